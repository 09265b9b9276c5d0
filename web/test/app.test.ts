// The chat page's list, forks, approvals and accounts. chat.test.ts has its behaviour under faults.
import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { randomBytes, randomUUID } from "node:crypto";
import { writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { after, before, test, type TestContext } from "node:test";
import { promisify } from "node:util";
import type { Browser, Page } from "playwright-core";
import { Example, readHashes, readMessages, readPending, readTitles, readVerification, sendMessage, waitForDraft, waitUntilConnected, waitUntilEqual } from "./example.ts";
import { createTempDirectory, launchBrowser, startAgent, waitTimeout } from "./harness.ts";

let browser: Browser;
before(async () => void (browser = await launchBrowser()));
after(() => browser.close());

async function runProgram(name: string, args: string[], env: Record<string, string> = {}): Promise<string> {
  return (await promisify(execFile)(resolve("build/bin", name), args, { timeout: waitTimeout, env: { ...process.env, ...env } })).stdout;
}

const getButton = (page: Page, name: string) => page.getByRole("button", { name, exact: true });
const getDialogId = (page: Page) => new URL(page.url()).hash.slice(1);
const waitForMessages = (page: Page, expected: string[]) => waitUntilEqual(() => readMessages(page), expected);

/** Opens the example in a new profile. The page may report no error. */
async function openProfile(t: TestContext, example: Example, width = 1280): Promise<Page> {
  const profile = await browser.newContext({ viewport: { width, height: 720 }, reducedMotion: "reduce" });
  profile.setDefaultTimeout(waitTimeout);
  const errors: unknown[] = [];
  profile.on("weberror", (error) => errors.push(error.error()));
  const page = await profile.newPage();
  t.after(async () => {
    errors.push(...(await page.locator("#problem:visible").allTextContents()));
    await profile.close();
    assert.deepEqual(errors, []);
  });
  await page.goto(`${example.url}?transport=websocket`);
  return page;
}

async function startExample(t: TestContext, ...flags: string[]): Promise<Example> {
  const example = await Example.start(...flags);
  t.after(() => example.close());
  return example;
}

async function clickInList(page: Page, title: string, action: "Rename" | "Delete"): Promise<void> {
  const item = page.locator("#dialogs li", { has: page.locator(".title", { hasText: title }) });
  await item.hover();
  await item.getByRole("button", { name: action }).click();
}

/** Returns the visible elements that extend beyond the viewport's sides. */
const findOverflow = (page: Page) =>
  page.evaluate(() =>
    [...document.body.querySelectorAll("*")].flatMap((element) => {
      const { left, right } = element.getBoundingClientRect();
      return element.checkVisibility() && (left < 0 || right > innerWidth) ? `${element.tagName}#${element.id}.${element.className}` : [];
    }),
  );

test("lists, renames, forks and deletes dialogs, and starts one offline", async (t) => {
  const example = await startExample(t);
  const page = await openProfile(t, example);
  await waitUntilConnected(page);
  let loadCount = 0;
  page.on("load", () => loadCount++);
  const originalId = getDialogId(page);
  await sendMessage(page, "count to 2");
  await sendMessage(page, "count to 3");
  const original = ["count to 2", "1 2", "count to 3", "1 2 3"];
  await waitForMessages(page, original);
  await clickInList(page, "count to 2", "Rename");
  await page.fill("#prompt-value", "Numbers");
  await page.keyboard.press("Enter");
  await waitUntilEqual(() => readTitles(page), ["Numbers"]);

  await getButton(page, "Edit").last().click();
  await page.getByLabel("Edited message").fill("count to 4");
  await getButton(page, "Save and send").dblclick();
  await waitForMessages(page, ["count to 2", "1 2", "count to 4", "1 2 3 4"]);
  await page.getByRole("link", { name: "an earlier version" }).click();
  await waitForMessages(page, original);
  assert.equal(getDialogId(page), originalId);
  await getButton(page, "Regenerate").first().click();
  await waitForMessages(page, ["count to 2", "1 2"]);
  await waitUntilEqual(() => readTitles(page), ["Numbers", "Numbers", "Numbers"]);

  example.network.goOffline();
  await page.fill("#text", "count to 5");
  await page.click("#new");
  await page.locator("#welcome").waitFor();
  await page.click("#send"); // the draft
  await waitUntilEqual(() => readPending(page), ["count to 5"]);
  await waitUntilEqual(async () => (await readTitles(page))[0], "count to 5");
  example.network.goOnline();
  await waitForMessages(page, ["count to 5", "1 2 3 4 5"]);

  const deletedId = getDialogId(page);
  await clickInList(page, "count to 5", "Delete");
  await page.click("#prompt-confirm");
  await waitUntilEqual(() => readTitles(page), ["Numbers", "Numbers", "Numbers"]);
  for (const id of [deletedId, randomUUID(), "no-id"]) {
    await page.evaluate((id) => void (location.hash = id), id);
    await page.getByText("This dialog could not be found").waitFor();
    await getButton(page, "Start a new dialog").click();
    await page.locator("#welcome").waitFor();
  }
  assert.equal(loadCount, 0);
});

test("on a phone: approvals, double clicks, a queued turn and upload progress", async (t) => {
  const example = await startExample(t, "-turns", "1");
  const page = await openProfile(t, example, 390);
  await waitUntilConnected(page);
  await getButton(page, "Refund order 1042").dblclick();
  await getButton(page, "Approve").waitFor();
  assert.deepEqual(await findOverflow(page), []);
  await getButton(page, "Cancel").click();
  await getButton(page, "Try again").click();
  await getButton(page, "Approve").dblclick();
  await page.locator("#entries .text:not(.streaming)", { hasText: "I refunded order 1042" }).waitFor();
  assert.deepEqual(await page.locator(".tool summary").allTextContents(), ["find_orderDone", "refund_orderDone"]);
  assert.deepEqual(await page.locator(".mine .text").allTextContents(), ["Refund order 1042"]);

  for (const text of ["count to 9000", "count to 9001"]) await sendMessage(page, text);
  await waitForDraft(page, " 3 ");
  await page.dblclick("#stop", { delay: 150 }); // long enough for the first turn to close
  await page.getByText("Stopped: ").waitFor();
  await waitForDraft(page, " 9 ");
  assert.equal(await page.getByText("Stopped: ").count(), 1);

  const runningId = getDialogId(page);
  await page.click("#new");
  await page.locator("#welcome").waitFor();
  const name = `${"long".repeat(30)}.bin`;
  await page.setInputFiles("#files", { name, mimeType: "application/octet-stream", buffer: randomBytes(2e6) });
  await Promise.all([example.network.waitForBytes(3e5).then(() => example.network.goOffline()), sendMessage(page, "x".repeat(200))]);
  await page.locator("#pending progress").waitFor();
  assert.deepEqual(await findOverflow(page), []);
  example.network.goOnline();
  await page.getByText("The server is busy").waitFor();

  await page.click("#show-list");
  assert.deepEqual(await findOverflow(page), []);
  await page.click(`#dialogs a[href="#${runningId}"]`);
  await page.getByText("Stopped: ").waitFor();
  await page.click("#stop");
  await waitUntilEqual(() => page.getByText("Stopped: ").count(), 2);
  await page.goBack();
  await page.locator("#entries").getByText(`I have read all 2000000 bytes of ${name}`).waitFor();
});

test("one account has the same dialogs in Go, the command and two profiles, and another has none", async (t) => {
  const provider = await startAgent("accounts");
  t.after(() => provider.stop());
  process.env.OIDC_CLIENT_SECRET = provider.clientSecret;
  const example = await startExample(t, "-oidc-issuer", provider.issuer, "-oidc-audience", provider.audience, "-oidc-client-id", provider.audience);
  const { address } = await (await fetch(`${example.url}agent.json`)).json();
  const signIn = async (page: Page, subject: string) => {
    await page.context().addCookies([{ name: "subject", value: subject, url: provider.issuer }]);
    await page.click("#sign-in");
    await waitUntilConnected(page);
    assert.equal(await page.textContent("#account-name"), subject);
  };
  const createDevices = async (subject: string) => {
    const [token, home] = [await (await fetch(`${provider.issuer}/sign-in?subject=${subject}`)).text(), createTempDirectory()];
    writeFileSync(join(home, "token"), token);
    return {
      runGoClient: async (text = ""): Promise<Record<string, string[]>> => JSON.parse(await runProgram("agent", ["client", address, token, text])),
      runCommand: (...args: string[]) => runProgram("acp", [...args, "--token-file", join(home, "token")], { ACP_HOME: home }),
    };
  };
  const readIds = async (page: Page) => (await page.locator("#dialogs a").evaluateAll((links: HTMLAnchorElement[]) => links.map((link) => link.hash.slice(1)))).sort();
  const findIds = (output: string) => [...new Set(output.match(/[0-9a-f]{8}-[0-9a-f-]{27}/g))].sort();

  // Each kind of device starts a dialog. That of Go is longer than one page of entries.
  const [laptop, alice] = await Promise.all([openProfile(t, example), createDevices("alice")]);
  await signIn(laptop, "alice");
  await sendMessage(laptop, "count to 2");
  await waitForMessages(laptop, ["count to 2", "1 2"]);
  await alice.runCommand("ask", address, "count to 3");
  const digestsById = await alice.runGoClient("count to 4");
  const ids = Object.keys(digestsById).sort();
  const longId = ids.find((id) => digestsById[id]!.length > 100)!;
  assert.equal(ids.length, 3);
  assert.deepEqual(findIds(await alice.runCommand("ls", address)), ids);
  await laptop.evaluate(() => dispatchEvent(new Event("focus")));
  await waitUntilEqual(() => readIds(laptop), ids);

  // The site refreshes a lost access token, and refuses a callback that it did not start.
  await laptop.context().clearCookies({ name: "access_token" });
  assert.equal((await (await laptop.request.get(`${example.url}session`)).json()).name, "alice");
  assert.equal((await laptop.request.get(`${example.url}session/callback?code=x&state=`)).status(), 400);

  const phone = await openProfile(t, example);
  const assertSameDialogs = async () => {
    await signIn(phone, "alice");
    await waitUntilEqual(() => readIds(phone), ids);
    for (const id of [...ids.filter((id) => id !== longId), longId]) {
      await phone.click(`#dialogs a[href="#${id}"]`);
      await waitUntilEqual(() => readHashes(phone), digestsById[id]!.slice(-100));
    }
    return phone.textContent("#me");
  };
  const firstIdentity = await assertSameDialogs();
  const turn = ["count to 4", "1 2 3 4"];
  assert.deepEqual(await readMessages(phone), turn);
  await waitUntilEqual(() => readVerification(phone), ["Chain verified", "Entries 5 to 104, linked"]);
  await phone.click("#earlier");
  await waitForMessages(phone, [...turn, ...turn]);
  assert.ok(await phone.isHidden("#earlier"));

  const devtools = await phone.context().newCDPSession(phone);
  await phone.goto("about:blank");
  await devtools.send("Storage.clearDataForOrigin", { origin: new URL(example.url).origin, storageTypes: "all" });
  await phone.goto(example.url);
  assert.notEqual(await assertSameDialogs(), firstIdentity);

  // A dialog that is deleted on another device stays readable, with an explanation.
  await clickInList(laptop, "1 2 3 4", "Delete");
  await laptop.click("#prompt-confirm");
  await phone.getByText("This dialog is no longer on the server").waitFor();
  assert.deepEqual(await readMessages(phone), turn);

  await phone.click("#sign-out");
  await phone.locator("#sign-in").waitFor();
  const recordCount = await phone.evaluate(async () => {
    const getResult = <T>(request: IDBRequest<T>) => new Promise<T>((resolve) => (request.onsuccess = () => resolve(request.result)));
    return getResult((await getResult(indexedDB.open("acp"))).transaction("records").objectStore("records").count());
  });
  assert.equal(recordCount, 0);

  await signIn(phone, "bob");
  await phone.evaluate((id) => void (location.hash = id), ids.find((id) => id !== longId)!);
  await phone.getByText("This dialog could not be found").waitFor();
  assert.deepEqual([await readIds(phone), await readMessages(phone)], [[], []]);
  const bob = await createDevices("bob");
  assert.deepEqual(await bob.runGoClient(), {});
  assert.deepEqual(findIds(await bob.runCommand("ls", address)).filter((id) => ids.includes(id)), []);
});
