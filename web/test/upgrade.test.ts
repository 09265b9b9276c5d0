import assert from "node:assert/strict";
import { cpSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { after, before, describe, test, type TestContext } from "node:test";
import type { Browser } from "playwright-core";
import { createTempDirectory, findFreePort, getResolverFlag, launchBrowser, serveDirectory, startAgent, type Agent } from "./harness.ts";
import { openPage } from "./page.ts";
import { buildRelease, dumpDatabase, fixtureDirectory, readSnapshot, restoreDatabase, storeBrowserKey, writeAgentKey, type Fixture } from "./release.ts";

const timeout = 120_000;

test("a database of format 1 opens whole, and its dialogs continue", { timeout }, async (t) => {
  const fixture: Fixture = JSON.parse(readFileSync(join(fixtureDirectory, "fixture.json"), "utf8"));
  const [serverDirectory, port, site] = [createTempDirectory(), await findFreePort(), await serveDirectory("dist")];
  cpSync(join(fixtureDirectory, "server"), serverDirectory, { recursive: true });
  writeAgentKey(serverDirectory);
  // The dialogs name the port of the agent that wrote the fixture, so Chromium maps it to this one's.
  const uri = fixture.address.split("#")[0]!;
  const startFixtureAgent = () => startAgent("strict", serverDirectory, port, `-uri=${uri}`, `-clock-offset=${fixture.time - Date.now()}ms`);
  let agent = await startFixtureAgent();
  await agent.stop();
  const browser = await launchBrowser(getResolverFlag(`MAP ${new URL(uri).host} 127.0.0.1:${port}`));
  t.after(() => Promise.all([browser.close(), agent.stop(), site.close()]));
  const page = await openPage(browser, site.url, agent, "webtransport");
  await restoreDatabase(page, fixture.database);
  await storeBrowserKey(page);

  for (const expected of Object.values(fixture.dialogs)) {
    const { info, ...content } = await readSnapshot(page, expected.info.id);
    assert.partialDeepStrictEqual(info, expected.info); // later releases may add fields
    assert.deepEqual({ ...content, info: expected.info }, expected);
  }
  const upgraded = await dumpDatabase(page);
  assert.equal(upgraded.version, 2);
  const listKeys = (name: string) => upgraded.tables.find((table) => table.name === name)!.rows.map((row) => JSON.stringify(row.key));
  const expectedKeys = Object.values(fixture.dialogs).map((dialog) => JSON.stringify([dialog.info.id, "migration"]));
  assert.partialDeepStrictEqual(new Set(listKeys("index-keys")), new Set(expectedKeys), "the first list will index each dialog");

  agent = await startFixtureAgent();
  const actual = await page.evaluate(async ({ open, offline }) => {
    const client = await acp.createClient({ ...options, signatures: true, token: (): string => client.identity });
    const dialog = await client.open(open.info.id);
    const input = open.info.open[0]!;
    for await (const event of dialog.events()) if (event.kind === "progress" && event.input === input) break;
    const abort = await dialog.cancel(input);
    const replies = [await dialog.ask({ text: "first", key: "logged" }), await dialog.ask({ text: "queued", key: "queued" })];
    await dialog.ask("last");
    const entries = await Array.fromAsync(dialog.history());
    const inverted = await dialog.openAsset(entries.findLast((entry) => entry.assets.length > 0)!.assets[0]!);
    const composed = await client.open(offline.info.id);
    await composed.ask("initiated");
    const listInputs = async (d: typeof dialog) => (await Array.fromAsync(d.history())).filter((e) => e.type === "input").map((e) => e.text);
    return {
      identity: client.identity, abort: abort.text, replies: replies.map((e) => e.text), inverted: [...(await inverted.bytes())],
      inputs: [await listInputs(dialog), await listInputs(composed)], unsignedCount: entries.length - (await dialog.verify()).signed,
      discoveredCount: (await Array.fromAsync(client.discover(address))).length,
    };
  }, fixture.dialogs);
  assert.deepEqual(actual, {
    identity: fixture.identity, abort: "so far", replies: ["first", "queued"], inverted: [252, 251],
    inputs: [["first", "a file", "hang so far", "queued", "a queued file", "last"], ["never initiated", "initiated"]],
    unsignedCount: 0, discoveredCount: 3,
  });
});

describe("beside a tab of the first release", { timeout: 600_000 }, () => {
  let browser: Browser, site: Awaited<ReturnType<typeof serveDirectory>>, agent: Agent;
  before(async () => {
    site = await serveDirectory("dist", { released: join(await buildRelease(), "dist") });
    [browser, agent] = await Promise.all([launchBrowser(), startAgent("plain")]);
  });
  after(() => Promise.all([browser.close(), site.close(), agent.stop()]));

  /** Opens a released tab with a dialog of one turn, and a tab of this build that has no client yet. */
  async function openTabs(t: TestContext) {
    const profile = await browser.newContext();
    t.after(() => profile.close());
    const released = await openPage(profile, `${site.url}released/`, agent, "webtransport");
    const dialog = await released.evaluateHandle(async () => (await startDialog()).dialog);
    const id = await dialog.evaluate(async (dialog) => (await dialog.ask("before"), dialog.id));
    return { profile, released, dialog, id, current: await openPage(profile, site.url, agent, "webtransport") };
  }

  test("the upgrade makes its commits fail", async (t) => {
    const { released, dialog, id, current } = await openTabs(t);
    await current.evaluate(async () => (await acp.createClient(options)).close());
    const upgraded = await dumpDatabase(current);
    const errors = await dialog.evaluate((dialog) =>
      Promise.all([dialog.send("after"), dialog.attach(new Blob(["after"])), dialog.terminate()].map(captureError)),
    );
    for (const { message } of errors) assert.match(message, /InvalidStateError/);
    assert.match((await released.evaluate(() => captureError(acp.createClient(options)))).message, /VersionError/);
    assert.deepEqual(await dumpDatabase(current), upgraded);

    const texts = await current.evaluate(async (id) => {
      const dialog = await (await acp.createClient(options)).open(id);
      await dialog.ask("upgraded");
      return (await Array.fromAsync(dialog.history())).map((entry) => entry.text);
    }, id);
    assert.deepEqual(texts, ["before", "before", "upgraded", "upgraded"]);
  });

  test("if it is unresponsive, the error says to close it, and then the upgrade succeeds", async (t) => {
    const { released, id, current } = await openTabs(t);
    // A synchronous request that gets no response stops the worker without using the processor.
    const stalled = Promise.withResolvers();
    await released.context().route("**/stall", stalled.resolve);
    released.workers()[0]!.evaluate(() => {
      const request = new XMLHttpRequest();
      request.open("GET", "/stall", false);
      request.send();
    }).catch(() => {}); // it ends with its tab
    await stalled.promise;
    const error = await current.evaluate(() => captureError(acp.createClient(options)));
    assert.equal(error.code, "database-blocked");
    assert.match(error.message, /close or reload the other tabs/);

    await released.close();
    assert.equal(await current.evaluate(async (id) => (await (await (await acp.createClient(options)).open(id)).ask("again")).seq, id), 4);
  });
});
