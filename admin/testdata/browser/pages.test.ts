// TestPagesInChromium starts the server, with one dialog whose turn fails once.

import assert from "node:assert/strict";
import { test } from "node:test";
import { chromium } from "playwright-core";

const { CHROMIUM, SERVER_URL, TOKEN } = process.env;

const postToServer = (path: string) => fetch(SERVER_URL + path, { method: "POST" });

test("an operator retries a failed turn, follows the dialog and takes it over", async (t) => {
  const args = ["--disable-gpu", "--no-proxy-server", "--host-resolver-rules=MAP 127.0.0.1 127.0.0.1,MAP * ~NOTFOUND"];
  const browser = await chromium.launch({ executablePath: CHROMIUM, args });
  t.after(() => browser.close());
  const page = await browser.newPage();
  page.setDefaultTimeout(60_000);
  const errors: string[] = [];
  page.on("pageerror", (error) => errors.push(error.message));
  const clickButton = (name: string) => page.getByRole("button", { name }).click();
  const waitForText = (selector: string, text: string) => page.locator(selector, { hasText: text }).waitFor();

  await page.goto(`${SERVER_URL}/admin/turns/failed`);
  await page.getByLabel("Operator token").fill(TOKEN!);
  await clickButton("Sign in");
  await waitForText("td.cause", "the bank is down: <img");
  await clickButton("Retry");
  await waitForText("#timeline .agent", "The agent's answer.");
  await waitForText("#timeline .operator", "retried the run");
  await waitForText("#heading", "Chain verified");

  await postToServer("/send/stream");
  await waitForText("#drafts .draft", "first <img");
  assert.equal(await page.locator("main img").count(), 0);
  await postToServer("/proceed");
  await waitForText("#timeline .agent", "> last");
  await page.locator("#drafts .draft").waitFor({ state: "detached" });

  await clickButton("Take over");
  await page.getByLabel("Your reply").fill("This is Ann.");
  await postToServer("/send/hello");
  await waitForText("#turns", "Taken over");
  await clickButton("Send reply to"); // the refresh has kept the text
  await waitForText("#timeline .operator", "This is Ann.");
  await clickButton("Hand back");
  await waitForText("#timeline .operator", "handed the dialog back");

  await page.setViewportSize({ width: 360, height: 740 });
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 360);
  await clickButton("Sign out");
  await page.getByLabel("Operator token").waitFor();
  assert.deepEqual(errors, []);
});
