// Prints the package's size, its start-up time, and how fast it is over each transport.
import { readdirSync, readFileSync } from "node:fs";
import { brotliCompressSync, constants, gzipSync } from "node:zlib";
import { openPage } from "./page.ts";
import { findFreePort, launchProfile, createTempDirectory, serveDirectory, startAgent, transports, getTrustFlag } from "./harness.ts";

const median = (values: number[]) => +values.sort((a, b) => a - b)[values.length >> 1]!.toFixed(1);

const [dir, port] = [createTempDirectory(), await findFreePort()];
let agent = await startAgent("plain", dir, port);
const site = await serveDirectory("dist");
const results: Record<string, Record<string, number>> = {};

for (const transport of transports) {
  const note = (name: string, values: number[]) => ((results[name] ??= {})[transport] = median(values));
  const browser = await launchProfile(createTempDirectory(), getTrustFlag(agent)); // a profile on disk: a private one would sync nothing
  const starts: [number, number][] = [];
  for (let i = 0; i < 8; i++) {
    const page = await openPage(browser, site.url, agent, transport);
    starts.push(
      await page.evaluate(async () => {
        const start = performance.now();
        const client = await acp.createClient(options);
        const ready = performance.now();
        await (await client.initiate(address)).ask("hello");
        return [ready - start, performance.now() - start] as [number, number];
      }),
    );
    await page.close();
  }
  note("createClient, first visit (ms)", [starts[0]![0]]);
  note("createClient, later visits (ms)", starts.slice(1).map(([ready]) => ready));
  note("createClient to first answer (ms)", starts.slice(1).map(([, waitForMessageCount]) => waitForMessageCount));

  const page = await openPage(browser, site.url, agent, transport);
  const measured = await page.evaluate(async () => {
    const time = async (runs: number, work: () => Promise<unknown>) => {
      const times = [];
      for (let i = 0; i < runs; i++) {
        const start = performance.now();
        await work();
        times.push(performance.now() - start);
      }
      return times;
    };
    const { client, dialog } = await startDialog();
    Object.assign(window, { dialog });
    const [text, body, file] = ["x".repeat(200), new Uint8Array(1 << 20), new Blob([new Uint8Array(20 << 20).map((_, i) => i >> 8)])];
    const times: Record<string, number[]> = {
      "turn, 200 B (ms)": await time(300, () => dialog.ask(text)),
      "turn, 1 MiB each way (ms)": await time(7, () => dialog.ask({ body })),
      "file, 20 MiB each way (ms)": await time(1, async () => {
        await dialog.openAsset((await dialog.ask({ assets: [await dialog.attach(file)] })).assets[0]!);
      }),
    };
    const long = await client.initiate(address);
    await long.ask("flood 5000");
    times["read 5,000 stored entries (ms)"] = await time(3, () => Array.fromAsync(long.history()));
    times["verify 5,000 entries (ms)"] = await time(3, () => long.verify());
    return times;
  });
  for (const [name, times] of Object.entries(measured)) note(name, times);

  const recoveries = [];
  for (let i = 0; i < 3; i++) {
    await agent.stop();
    agent = await startAgent("plain", dir, port);
    const start = performance.now();
    await page.evaluate(`dialog.ask("back")`);
    recoveries.push(performance.now() - start);
  }
  note("answer after a killed server is back (ms)", recoveries);
  await browser.close();
}
await Promise.all([agent.stop(), site.close()]);
console.table(results);

const files = readdirSync("dist").filter((name) => /\.(js|wasm)$/.test(name)).map((name) => readFileSync(`dist/${name}`));
const megabytes = (pack: (file: Buffer) => Buffer) => (files.reduce((sum, file) => sum + pack(file).length, 0) / 1e6).toFixed(2);
const brotli = (file: Buffer) => brotliCompressSync(file, { params: { [constants.BROTLI_PARAM_LGWIN]: 24 } });
console.log(`size: ${megabytes((file) => file)} MB, ${megabytes((file) => gzipSync(file, { level: 9 }))} with gzip, ${megabytes(brotli)} with Brotli`);
