import assert from "node:assert/strict";
import { describe, test, type TestContext } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import type { Transport } from "../src/index.js";
import { waitUntilEqual } from "./example.ts";
import { createTempDirectory, findFreePort, getTrustFlag, launchBrowser, serveDirectory, startAgent, transports } from "./harness.ts";
import { Network } from "./network.ts";
import { openPage } from "./page.ts";

/** Starts an agent behind a proxy, and opens a page for it. */
async function setUp(t: TestContext, ...transports: Transport[]) {
  const [directory, port, site] = [createTempDirectory(), await findFreePort(), await serveDirectory("dist")];
  const network = new Network(port);
  const uriFlag = `-uri=https://${await network.listen()}/test`;
  let agent = await startAgent("plain", directory, port, uriFlag);
  const browser = await launchBrowser(getTrustFlag(agent));
  t.after(async () => {
    await Promise.all([browser.close(), agent.stop(), site.close()]);
    network.close();
  });
  const page = await openPage(browser, site.url, agent, ...transports);
  const client = await page.evaluateHandle(() => acp.createClient(options));
  return { network, client, agent, restartAgent: async () => void (agent = await startAgent("plain", directory, port, uriFlag)) };
}

const getIntervals = (times: number[]) => times.slice(1).map((time, i) => Math.round(time - times[i]!));

describe("reconnection", { timeout: 240_000, concurrency: 2 }, () => {
  test("a slow server gets one handshake on each transport", async (t) => {
    const { network, client, agent } = await setUp(t, ...transports);
    agent.sendSignal("SIGSTOP");
    const answer = client.evaluate(async (client) => (await (await client.initiate(address)).ask("hello")).text);
    await waitUntilEqual(async () => network.connectTimes.udp.length, 1);
    await sleep(2500); // longer than any retry interval, and shorter than Chromium's handshake timeout
    const counts = [network.connectTimes.udp.length, network.connectTimes.tcp.length];
    agent.sendSignal("SIGCONT");
    assert.deepEqual(counts, [1, 1]);
    assert.equal(await answer, "hello");
  });

  test("a session whose server is slow is not probed with handshakes", async (t) => {
    const { network, client, agent } = await setUp(t, "webtransport");
    const dialog = await client.evaluateHandle((client) => client.initiate(address));
    agent.sendSignal("SIGSTOP");
    const answer = dialog.evaluate(async (dialog) => (await dialog.ask("hello")).text);
    await sleep(2500);
    agent.sendSignal("SIGCONT");
    assert.equal(await answer, "hello");
    assert.equal(network.connectTimes.udp.length, 1);
  });

  test("WebSocket is retried with backoff while one WebTransport handshake is unanswered", async (t) => {
    const { network, client, agent, restartAgent } = await setUp(t, ...transports);
    await agent.stop();
    const answer = client.evaluate(async (client) => (await (await client.initiate(address)).ask("hello")).text);
    // Chromium repeats a TLS connection that is closed at once, so each attempt makes two.
    const getAttemptTimes = () => network.connectTimes.tcp.filter((_, i) => i % 2 === 0);
    await waitUntilEqual(async () => getAttemptTimes().length >= 7, true);
    const [tcpIntervals, udpIntervals] = [getIntervals(getAttemptTimes()), getIntervals(network.connectTimes.udp)];
    await restartAgent();
    assert.equal(await answer, "hello");

    const median = tcpIntervals.toSorted((a, b) => a - b)[tcpIntervals.length >> 1]!;
    assert.ok(median > 1000 && median < 2500, `WebSocket intervals: ${tcpIntervals}`);
    assert.ok(udpIntervals.every((interval) => interval > 3000), `WebTransport intervals: ${udpIntervals}`);
  });

  test("cancelling a blocked upload leaves its session usable", async (t) => {
    const { network, client } = await setUp(t, "webtransport");
    const dialog = await client.evaluateHandle((client) => client.initiate(address));
    const uploadStarted = network.waitForBytes(3e5).then(() => (network.blockUdp = true));
    await dialog.evaluate(async (dialog) => void (await dialog.send({ assets: [await dialog.attach(new Blob([new Uint8Array(5e6)]))] })));
    await uploadStarted;
    await sleep(300); // until the browser's send buffer is full
    const deleted = dialog.evaluate((dialog) => dialog.delete());
    await sleep(300);
    network.blockUdp = false;
    await deleted;
    assert.equal(await client.evaluate(async (client) => (await (await client.initiate(address)).ask("hello")).text), "hello");
    assert.equal(network.connectTimes.udp.length, 1);
  });
});
