// Takes the picture of examples/web that the docs show, or one at the path that is given.
import { waitUntilConnected, waitUntilEqual, Example, readMessages, sendMessage } from "./example.ts";
import { launchBrowser } from "./harness.ts";

const [example, browser] = await Promise.all([Example.start(), launchBrowser()]);
const page = await browser.newPage({ viewport: { width: 1240, height: 780 } });
await page.goto(example.url);
await waitUntilConnected(page);
const waitForMessageCount = (messageCount: number) => waitUntilEqual(async () => (await readMessages(page)).length, messageCount);

for (const text of ["Can I write while offline?", "How is our history verified?"]) {
  await sendMessage(page, text);
  await waitForMessageCount(2);
  await page.click("#new");
  await page.locator("#welcome").waitFor();
}
await page.setInputFiles("#files", "../LICENSE");
await sendMessage(page, "Did this arrive whole?");
await waitForMessageCount(2);
await sendMessage(page, "Please refund order 1042");
await page.getByRole("button", { name: "Approve" }).waitFor();
await page.locator("#dialogs small", { hasText: "Not sent" }).waitFor({ state: "hidden" });
await page.screenshot({ path: process.argv[2] ?? "../docs/chat.png", caret: "hide" });
await Promise.all([browser.close(), example.close()]);
