// Wrote testdata/format1 with the released package and agent. The fixture pins that release, so it is never written again.
import { execFileSync } from "node:child_process";
import { mkdirSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { DatabaseSync } from "node:sqlite";
import { launchBrowser, serveDirectory, startAgent } from "./harness.ts";
import { openPage } from "./page.ts";
import { buildRelease, dumpDatabase, fixtureDirectory, readSnapshot, storeBrowserKey, writeAgentKey, type Fixture } from "./release.ts";

process.chdir(await buildRelease());
execFileSync("go", ["build", "-o", "build/bin/", "./test/agent"]);
const serverDirectory = join(fixtureDirectory, "server");
mkdirSync(serverDirectory, { recursive: true });
writeAgentKey(serverDirectory);
const [agent, site, browser] = await Promise.all([startAgent("strict", serverDirectory), serveDirectory("dist"), launchBrowser()]);
const page = await openPage(browser, site.url, agent, "webtransport");
await page.exposeFunction("killAgent", () => agent.stop());
await page.evaluate(async () => (await acp.createClient(options)).close());
await storeBrowserKey(page);

const { identity, ...ids } = await page.evaluate(async () => {
  const client = await acp.createClient({ ...options, signatures: true, token: (): string => client.identity });
  const terminated = await client.initiate(address);
  await terminated.ask("question Book it?");
  await terminated.terminate("done");

  const open = await client.initiate(address);
  const attachBytes = (...bytes: number[]) => open.attach(new File([new Uint8Array(bytes)], "data.bin"));
  await open.ask({ text: "first", key: "logged" });
  await open.openAsset((await open.ask({ text: "a file", assets: [await attachBytes(0, 1, 2)] })).assets[0]!);
  await open.checkpoint();
  await open.send("hang so far");
  for await (const event of open.events()) if (event.kind === "progress") break;
  await (window as unknown as { killAgent(): Promise<void> }).killAgent();
  await open.send({ text: "queued", key: "queued" });
  await open.send({ text: "a queued file", assets: [await attachBytes(3, 4)] });

  const offline = await client.compose(address);
  await offline.send("never initiated");
  await client.close();
  return { identity: client.identity, open: open.id, offline: offline.id, terminated: terminated.id };
});
const database = await dumpDatabase(page);
const dialogs = { open: await readSnapshot(page, ids.open), offline: await readSnapshot(page, ids.offline), terminated: await readSnapshot(page, ids.terminated) };
const fixture: Fixture = { time: Date.now(), address: agent.address, identity, dialogs, database };
writeFileSync(join(fixtureDirectory, "fixture.json"), `${JSON.stringify(fixture, null, 1)}\n`);
await Promise.all([browser.close(), site.close()]);

rmSync(join(serverDirectory, "agent.key"));
using server = new DatabaseSync(join(serverDirectory, "agent.db"));
server.exec("PRAGMA wal_checkpoint(TRUNCATE)");
