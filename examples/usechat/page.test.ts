// The page in Chromium, on loopback. Run it with "go test". With SCREENSHOTS=DIRECTORY it also saves pictures.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { delimiter, join } from "node:path";
import { createInterface } from "node:readline";
import { after, test } from "node:test";
import { chromium, type Page } from "playwright-core";

const directory = mkdtempSync(join(tmpdir(), "usechat-"));

async function startServer(listen: string, wordDelay: string) {
  const child = spawn(process.env.SERVER_PROGRAM!, ["-dir", directory, "-listen", listen, "-word-delay", wordDelay], { stdio: ["ignore", "pipe", "inherit"] });
  process.on("exit", () => child.kill("SIGKILL"));
  const [url] = await once(createInterface(child.stdout), "line", { signal: AbortSignal.timeout(60_000) });
  return { url: new URL(url), kill: () => (child.kill("SIGKILL"), once(child, "exit")) };
}

let server = await startServer("127.0.0.1:0", "2s"); // so slow that the tests can act in mid-answer
async function restartServer() {
  await server.kill();
  server = await startServer(server.url.host, "10ms");
}

const programs = ["chromium-headless-shell", "chromium"].flatMap((name) => process.env.PATH!.split(delimiter).map((path) => join(path, name)));
const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM ?? programs.find((path) => existsSync(path)),
  args: ["--disable-gpu", "--no-proxy-server", "--host-resolver-rules=MAP 127.0.0.1 127.0.0.1,MAP * ~NOTFOUND"],
});
after(async () => {
  await Promise.all([browser.close(), server.kill()]);
  rmSync(directory, { recursive: true });
});

const pageErrors: Error[] = [];
async function createProfile() {
  const profile = await browser.newContext({ viewport: { width: 760, height: 640 } });
  profile.setDefaultTimeout(60_000);
  return profile.on("weberror", (event) => pageErrors.push(event.error()));
}
const alice = await createProfile();

async function openChat(id: string, profile = alice) {
  const page = await profile.newPage();
  await page.goto(`${server.url}#${id}`);
  return page;
}

const clickButton = (page: Page, name: string) => page.getByRole("button", { name }).first().click();
const getTexts = (page: Page) => page.locator("article p").allTextContents();
const waitForStatus = (page: Page, status: string) => page.locator(`article:last-of-type[data-status=${status}]`).waitFor();
const waitForFirstWord = (page: Page) => page.locator("[data-status=running] p", { hasText: "Which" }).waitFor();

async function sendText(page: Page, text: string) {
  await page.getByLabel("Message").fill(text);
  await clickButton(page, "Send");
}

async function saveScreenshot(page: Page, name: string) {
  if (process.env.SCREENSHOTS) await page.screenshot({ path: join(process.env.SCREENSHOTS, `${name}.png`) });
}

const question = "Which order should I refund? Try 1042 or 1043.";

test("stop works after a reload", async () => {
  const page = await openChat("stop");
  await sendText(page, "Hello");
  await waitForFirstWord(page);
  await page.reload();
  await waitForFirstWord(page);
  await clickButton(page, "Stop");
  await waitForStatus(page, "cancelled");
  const texts = await getTexts(page);
  assert(texts.length === 2 && question.startsWith(texts[1]!) && texts[1] !== question, texts.join());
  await page.reload();
  await waitForStatus(page, "cancelled");
  assert.deepEqual(await getTexts(page), texts);
});

test("a reload and kill -9 in mid-answer end in the exact text, once", async () => {
  const page = await openChat("kill");
  await sendText(page, "Hello");
  await waitForFirstWord(page);
  await page.reload();
  await waitForFirstWord(page);
  await restartServer();
  await waitForStatus(page, "done");
  assert.deepEqual(await getTexts(page), ["Hello", question]);
});

test("an approval survives a restart, and another account sees nothing", async () => {
  const page = await openChat("refund");
  await sendText(page, "Please refund order 1042");
  await page.getByText("Refund order 1042?").waitFor();
  await saveScreenshot(page, "approval");
  await restartServer();

  const other = await openChat("refund", await createProfile());
  await other.getByText("Try “Please refund").waitFor();
  assert.deepEqual(await getTexts(other), []);

  await page.reload();
  await clickButton(page, "Approve");
  await waitForStatus(page, "done");
  assert.match((await getTexts(page)).join("|"), /^Please refund order 1042\|Let me look that up\.\|The kettle cost 40 €\.\|I refunded order 1042, receipt R-\S+\.$/);
  await page.setViewportSize({ width: 390, height: 700 });
  await saveScreenshot(page, "phone");

  await clickButton(page, "Edit");
  await page.getByLabel("Message").fill("Hello");
  await clickButton(page, "Save");
  await page.getByText(question).waitFor();
  await page.reload();
  await waitForStatus(page, "done");
  assert.deepEqual(await getTexts(page), ["Hello", question]);
  assert.deepEqual(pageErrors, []);
});

test("an approval can be answered after a later message", async () => {
  const page = await openChat("late");
  await sendText(page, "Please refund order 1043");
  await waitForStatus(page, "waiting");
  await sendText(page, "Hello");
  await waitForStatus(page, "done");
  await clickButton(page, "Approve");
  await page.locator("[data-status=done]", { hasText: "I refunded order 1043" }).waitFor();
  const texts = await getTexts(page);
  await page.reload();
  await waitForStatus(page, "done");
  assert.deepEqual(await getTexts(page), texts);
  assert.deepEqual(pageErrors, []);
});
