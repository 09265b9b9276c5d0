import assert from "node:assert/strict";
import { test, type TestContext } from "node:test";
import { openPage } from "./page.ts";
import { findFreePort, launchProfile, createTempDirectory, serveDirectory, startAgent } from "./harness.ts";

const timeout = 120_000;

test("a dialog begun offline, with a file, is sent after the browser restarts", { timeout }, async (t) => {
  const [profile, data, port, site] = [createTempDirectory(), createTempDirectory(), await findFreePort(), await serveDirectory("dist")];
  let agent = await startAgent("plain", data, port);
  await agent.stop();
  let browser = await launchProfile(profile);
  t.after(() => Promise.all([browser.close(), agent.stop(), site.close()]));
  const before = await (await openPage(browser, site.url, agent, "webtransport")).evaluate(async () => {
    const client = await acp.createClient(options);
    const dialog = await client.compose(address);
    await dialog.send({ text: "from the train", assets: [await dialog.attach(new Blob([new Uint8Array([0, 1])]))] });
    return { identity: client.identity, id: dialog.id };
  });
  await browser.close();

  [agent, browser] = await Promise.all([startAgent("plain", data, port), launchProfile(profile)]);
  const after = await (await openPage(browser, site.url, agent, "webtransport")).evaluate(async (id) => {
    const dialog = await (await acp.createClient(options)).open(id);
    for await (const event of dialog.events()) if (event.kind === "entry" && event.entry.target) break;
    const [input, reply] = await Array.fromAsync(dialog.history());
    return [input!.author, input!.text, [...new Uint8Array(await (await dialog.openAsset(reply!.assets[0]!)).arrayBuffer())]];
  }, before.id);
  assert.deepEqual(after, [before.identity, "from the train", [255, 254]]);
});

test("a full quota is named, and the dialog goes on", { timeout }, async (t) => {
  const [site, agent, browser] = await Promise.all([serveDirectory("dist"), startAgent("plain"), launchProfile(createTempDirectory())]);
  t.after(() => Promise.all([browser.close(), agent.stop(), site.close()]));
  const page = await openPage(browser, site.url, agent, "webtransport");
  await (await browser.newCDPSession(page)).send("Storage.overrideQuotaForOrigin", { origin: new URL(site.url).origin, quotaSize: 2 << 20 });
  const actual = await page.evaluate(async () => {
    const { dialog } = await startDialog();
    const body = new Uint8Array(4 << 20);
    for (let i = 0; i < body.length; i += 1 << 16) crypto.getRandomValues(body.subarray(i, i + (1 << 16)));
    const failures = [await captureError(dialog.send({ body })), await captureError(dialog.attach(new Blob([body])))];
    await dialog.ask("small");
    return { failures, log: (await Array.fromAsync(dialog.history())).map((entry) => entry.text) };
  });
  for (const { message, queued } of actual.failures) assert.match(`${queued} ${message}`, /^false .*QuotaExceededError/);
  assert.deepEqual(actual.log, ["small", "small"]);
});

/** Opens a page in a profile on disk, with a dialog of one turn. */
async function setUp(t: TestContext) {
  const [site, agent, browser] = await Promise.all([serveDirectory("dist"), startAgent("plain"), launchProfile(createTempDirectory())]);
  t.after(() => Promise.all([browser.close(), agent.stop(), site.close()]));
  const page = await openPage(browser, site.url, agent, "webtransport");
  const dialog = await page.evaluateHandle(async () => (await startDialog()).dialog);
  await dialog.evaluate((dialog) => dialog.ask("before"));
  return { browser, page, dialog };
}

test("a connection to IndexedDB that the browser closes is reopened", { timeout }, async (t) => {
  const { browser, page, dialog } = await setUp(t);
  await page.evaluate(async () => {
    const db = await getResult(indexedDB.open("acp"));
    db.onclose = () => (document.title = "closed");
    Object.assign(window, { db });
  });
  const internals = await browser.newPage();
  await internals.goto("chrome://indexeddb-internals");
  await internals.getByText("Force close").click();
  await page.waitForFunction(() => document.title === "closed");
  const texts = await dialog.evaluate(async (dialog) => {
    await dialog.ask("after");
    return (await Array.fromAsync(dialog.history())).map((entry) => entry.text);
  });
  assert.deepEqual(texts, ["before", "before", "after", "after"]);
});

test("after the site's data is cleared, calls fail with the cause and nothing is stored again", { timeout }, async (t) => {
  const { browser, page, dialog } = await setUp(t);
  await (await browser.newCDPSession(page)).send("Storage.clearDataForOrigin", { origin: new URL(page.url()).origin, storageTypes: "indexeddb" });
  const error = await dialog.evaluate((dialog) => captureError(dialog.send("after")));
  assert.match(`${error.code} ${error.message}`, /^database-replaced .*was deleted: reload the page/);
  assert.deepEqual(await page.evaluate(() => indexedDB.databases()), []);
  assert.equal(await page.evaluate(async () => (await (await startDialog()).dialog.ask("new")).seq), 2);
});

test("a client does not continue on a new database with the same name", { timeout }, async (t) => {
  const { page } = await setUp(t);
  const code = await page.evaluate(async () => {
    const previous = await acp.createClient({ database: "other" });
    await getResult(indexedDB.deleteDatabase("other"));
    await acp.createClient({ database: "other" });
    return (await captureError(previous.compose(address))).code;
  });
  assert.equal(code, "database-replaced");
});

test("unloading needs confirmation only while a message or file is not yet stored", { timeout }, async (t) => {
  const { dialog } = await setUp(t);
  const actual = await dialog.evaluate(async (dialog) => {
    const isGuarded = () => !dispatchEvent(new Event("beforeunload", { cancelable: true }));
    const states = [];
    for (const call of [() => dialog.attach(new Blob(["a"])), () => dialog.send("b"), () => dialog.append("c"), () => captureError(dialog.ask({ text: "d", meta: true }))]) {
      const result = call();
      const before = isGuarded();
      await result;
      states.push([before, isGuarded()]);
    }
    dialog.ask("hang for ever").catch(() => {});
    const before = isGuarded();
    for await (const event of dialog.events()) if (event.kind === "progress" && event.text.startsWith("for")) break;
    return [...states, [before, isGuarded()]];
  });
  assert.deepEqual(actual, Array(5).fill([true, false]));
});
