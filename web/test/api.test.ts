import assert from "node:assert/strict";
import { after, before, describe, test, type TestContext } from "node:test";
import type { Browser } from "playwright-core";
import type { DialogEvent, TokenRequest, Transport } from "../src/index.js";
import { openPage } from "./page.ts";
import { launchBrowser, serveDirectory, startAgent, transports, getTrustFlag, type Agent } from "./harness.ts";

let browser: Browser, site: Awaited<ReturnType<typeof serveDirectory>>, plain: Agent, strict: Agent, untrusted: Agent, wrongKey: Agent;
before(async () => {
  [site, plain, strict, untrusted, wrongKey] = await Promise.all([
    serveDirectory("dist"), startAgent("plain"), startAgent("strict"), startAgent("plain"), startAgent("wrong-key"),
  ]);
  browser = await launchBrowser(getTrustFlag(plain, strict, wrongKey));
});
after(() => Promise.all([browser.close(), site.close(), plain.stop(), strict.stop(), untrusted.stop(), wrongKey.stop()]));

/** Runs a function in a new page. An uncaught error there fails the test. */
async function runInPage<T>(t: TestContext, transport: Transport, run: () => Promise<T>, agent = plain): Promise<T> {
  const page = await openPage(browser, site.url, agent, transport);
  const errors: Error[] = [];
  page.on("pageerror", (error) => errors.push(error));
  t.after(() => page.close());
  const result = await page.evaluate(run);
  assert.deepEqual(errors, []);
  return result;
}

const timeout = 120_000;

for (const transport of transports) {
  describe(transport, { timeout }, () => {
    test("text streams whole, though its characters are split on the way", async (t) => {
      const actual = await runInPage(t, transport, async () => {
        const { dialog } = await startDialog();
        const events: DialogEvent[] = [];
        const watching = (async () => {
          for await (const event of dialog.events()) if (events.push(event) && event.kind === "entry" && event.entry.target) break;
        })();
        const pieces = await Array.fromAsync((await dialog.send(`drip \ufeff${"é🦆語 ".repeat(12)}`)).stream());
        await watching;
        const progress = events.flatMap((event) => (event.kind === "progress" ? event.text : [])).join("");
        return { pieces, progress, first: events[0], history: (await Array.fromAsync(dialog.history())).map((e) => [e.seq, e.type, e.target]) };
      });
      const expected = `\ufeff${"é🦆語 ".repeat(12)}`;
      assert.equal(actual.pieces.join(""), expected);
      assert.ok(actual.pieces.length > 1 && actual.progress && expected.startsWith(actual.progress), actual.progress);
      assert.deepEqual(actual.first, { kind: "state", state: "active", transport, error: undefined });
      assert.deepEqual(actual.history, [[1, "input", 0], [2, "output", 1]]);
    });

    test("large bodies and files go both ways", async (t) => {
      const actual = await runInPage(t, transport, async () => {
        const { dialog } = await startDialog();
        const data = new Uint8Array((3 << 20) + 5).map((_, i) => Math.imul(i, 2654435761) >>> 24);
        const echo = await dialog.ask({ body: data });
        const sent = await dialog.attach(new File([data], "page é.html", { type: "text/html" }));
        const reply = await dialog.ask({ text: "a file", assets: [sent] });
        const file = await dialog.openAsset(reply.assets[0]!);
        const inverted = new Uint8Array(await file.arrayBuffer());
        const empty = await dialog.ask({ assets: [await dialog.attach(new Blob([], { type: "image/png" }))] });
        return {
          echoed: echo.body.length === data.length && data.every((byte, i) => echo.body[i] === byte),
          inverted: inverted.length === data.length && data.every((byte, i) => inverted[i] === 255 - byte),
          file: [reply.text, file.name, file.type],
          empty: await dialog.openAsset(empty.assets[0]!).then((file) => [file.size, file.type]),
        };
      });
      assert.deepEqual(actual, { echoed: true, inverted: true, file: ["inverted", "page é.html", "application/octet-stream"], empty: [0, "image/png"] });
    });

    test("messages keep their order, and a slow reader misses none", async (t) => {
      const actual = await runInPage(t, transport, async () => {
        const { dialog } = await startDialog();
        const slow = dialog.events();
        await slow.next();
        await Promise.all(Array.from({ length: 40 }, (_, i) => dialog.ask(`${i}`)));
        await dialog.ask("flood 300");
        await dialog.terminate("done");
        const entries = (await Array.fromAsync(slow)).flatMap((event) => (event.kind === "entry" ? event.entry : []));
        return { seqs: entries.map((e) => e.seq), inputs: entries.filter((e) => e.type === "input").map((e) => e.text), late: await captureError(dialog.send("x")) };
      });
      assert.deepEqual(actual.seqs, Array.from({ length: 80 + 302 + 1 }, (_, i) => i + 1));
      assert.deepEqual(actual.inputs, [...Array.from({ length: 40 }, (_, i) => `${i}`), "flood 300"]);
      assert.equal(actual.late.status, 410);
    });

    test("live media goes both ways", async (t) => {
      const actual = await runInPage(t, transport, async () => {
        const { dialog } = await startDialog();
        await dialog.send("mirror");
        const track = await dialog.startTrack("microphone", "audio/opus");
        const timer = setInterval(() => track.send(new Uint8Array([1, 2, 3])), 20);
        const { value: frame } = await dialog.frames().next();
        clearInterval(timer);
        const large = await captureError(track.send(new Uint8Array(961)));
        await track.stop();
        return [frame!.track, [...frame!.data], large.status];
      });
      assert.deepEqual(actual, ["mirror", [1, 2, 3], 413]);
    });

    test("the server must prove the identity in the address, unless the origin is trusted", async (t) => {
      const actual = await runInPage(t, transport, async () => {
        const client = await acp.createClient(options);
        const error = await captureError(client.initiate(address));
        const { dialog } = await startDialog({ database: "other", trustOrigin: true });
        return { error, reply: (await dialog.ask("hello")).text };
      }, wrongKey);
      assert.match(`${actual.error.code} ${actual.error.message}`, /^identity .*proof/);
      assert.equal(actual.reply, "hello");
    });

    test("a certificate that is not trusted gets no connection", async (t) => {
      const actual = await runInPage(t, transport, async () => {
        const client = await acp.createClient({ ...options, certificateHashes: ["00".repeat(32)] });
        for await (const event of (await client.compose(address)).events()) {
          if (event.kind === "state" && (event.error || event.state === "active")) return event.error?.message;
        }
      }, untrusted);
      assert.match(actual!, transport === "websocket" ? /over WebSocket: .*closed/ : /over WebTransport: .*handshake failed/);
    });
  });
}

describe("the package", { timeout }, () => {
  const run = <T>(t: TestContext, f: () => Promise<T>, agent?: Agent) => runInPage(t, "webtransport", f, agent);

  test("a signal ends the call and not the turn; cancel ends the turn", async (t) => {
    const actual = await run(t, async () => {
      const { dialog } = await startDialog();
      const never = await captureError(dialog.ask("never sent", { signal: AbortSignal.abort() }));
      const timedOut = await captureError(dialog.ask("hang so far", { signal: AbortSignal.timeout(50) }));
      for await (const event of dialog.events()) if (event.kind === "progress") break;
      const abort = await dialog.cancel(1);
      const out = await dialog.send("hang again");
      const stream = out.stream();
      await stream.next();
      await out.cancel();
      return { never, timedOut, abort: [abort.type, abort.text], cancelled: await captureError(stream.next()), failed: await captureError(dialog.ask("fail no rooms")) };
    });
    assert.deepEqual([actual.never.code, actual.never.name, actual.never.queued], ["signal", "AbortError", false]);
    assert.deepEqual([actual.timedOut.code, actual.timedOut.name, actual.timedOut.queued], ["signal", "TimeoutError", true]);
    assert.deepEqual(actual.abort, ["abort", "so far"]);
    assert.deepEqual([actual.cancelled.code, actual.cancelled.text], ["turn-aborted", "again"]);
    assert.match(actual.failed.message, /no rooms/);
  });

  test("keys, questions, checkpoints and the life of a dialog", async (t) => {
    const actual = await run(t, async () => {
      const { client, dialog } = await startDialog();
      const keyed = [await dialog.ask({ text: "once", key: "k" }), await dialog.ask({ text: "once", key: "k" })];
      const question = await dialog.ask("question Book it?");
      const answers = [await dialog.ask({ text: "yes", answering: question }), await dialog.ask({ text: "yes", answering: question })];
      const checkpoint = await dialog.checkpoint();
      const watching = captureError(Array.fromAsync(dialog.events()));
      await client.close();
      const closed = [(await watching).code, (await captureError(dialog.info())).code];

      const again = await acp.createClient(options);
      const resumed = await again.resume(address, dialog.id);
      const listed = async () => [await Array.fromAsync(again.dialogs()), await Array.fromAsync(again.discover(address))].map((list) => list.map((info) => info.id === dialog.id));
      const [before, verified, transcript] = [await listed(), await resumed.verify(), await (await resumed.transcript()).text()];
      await resumed.delete();
      return {
        keyed: keyed.map((e) => e.seq), question: question.isQuestion, answers: answers.map((e) => e.text), closed, before, after: await listed(),
        verified: [verified.tail.seq, verified.tail.hash === checkpoint.hash], transcript: transcript.includes("Book it?"),
      };
    });
    assert.deepEqual(actual, {
      keyed: [2, 2], question: true, answers: ["true", "false"], closed: ["closed", "closed"], before: [[true], [true]], after: [[], []],
      verified: [9, true], transcript: true,
    });
  });

  test("the key stays in WebCrypto, and each database has its own", async (t) => {
    const actual = await run(t, async () => {
      const [one, same, other] = await Promise.all([acp.createClient(), acp.createClient(), acp.createClient({ database: "other" })]);
      const db = await getResult(indexedDB.open("acp"));
      const pair: CryptoKeyPair = await getResult(db.transaction("settings").objectStore("settings").get("key"));
      const exported = await crypto.subtle.exportKey("pkcs8", pair.privateKey).then(() => true, () => false);
      return { same: one.identity === same.identity, other: one.identity === other.identity, exported, form: /^did:key:z6Mk/.test(one.identity) };
    });
    assert.deepEqual(actual, { same: true, other: false, exported: false, form: true });
  });

  test("persistent storage is requested unless persist is false", async (t) => {
    const counts = await run(t, async () => {
      let requestCount = 0;
      const persist = navigator.storage.persist.bind(navigator.storage);
      navigator.storage.persist = () => (requestCount++, persist());
      await acp.createClient({ persist: false });
      const before = requestCount;
      await acp.createClient();
      return [before, requestCount];
    });
    assert.deepEqual(counts, [0, 1]);
  });

  test("tokens and signatures reach a server that requires them", async (t) => {
    const actual = await run(t, async () => {
      // A 401 is retried for 30 s, so end the call at its fifth token.
      const controller = new AbortController();
      let callCount = 0;
      let token = (): string => (++callCount === 5 && controller.abort(), "forged");
      const client = await acp.createClient({ ...options, signatures: true, token: async () => token() });
      const forged = await captureError(client.initiate(address, { signal: controller.signal }));
      token = () => client.identity;
      const dialog = await client.initiate(address);
      await dialog.ask("signed");
      const unsigned = await (await acp.createClient({ ...options, token })).initiate(address);
      return [forged.status, (await dialog.verify()).signed, (await captureError(unsigned.ask("unsigned"))).message];
    }, strict);
    assert.deepEqual(actual.slice(0, 2), [401, 2]);
    assert.match(`${actual[2]}`, /sign/i);
  });

  test("the token function is told the dialog and its subject, and a message waits for that subject's token", async (t) => {
    const actual = await run(t, async () => {
      const requests: TokenRequest[] = [];
      let user = "alice";
      const client = await acp.createClient({ ...options, signatures: true, token: (_, request): string => (requests.push(request), `${client.identity}~${user}`) });
      const dialog = await client.initiate(address);
      await dialog.ask("first");
      const known = [requests[0], requests.at(-1)];

      user = "bob";
      const discovered = await Array.fromAsync(client.discover(address));
      const withoutDialog = requests.some((request) => !request.dialog && !request.subject);
      const out = await dialog.send("second");
      for await (const event of dialog.events()) if (event.kind === "state" && event.error?.status === 401) break;
      const { pending, subject } = await dialog.info();
      user = "alice";
      const named = await client.compose(address, { subject: "carol" });
      return { id: dialog.id, known, discovered, withoutDialog, pending, reply: (await out.answer()).text, subjects: [subject, (await named.info()).subject] };
    }, strict);
    const { id } = actual;
    assert.deepEqual(actual, {
      id, known: [{ dialog: id }, { dialog: id, subject: "alice" }], discovered: [], withoutDialog: true, pending: 1, reply: "second", subjects: ["alice", "carol"],
    });
  });

  test("a question that is asked while another input is queued is void", async (t) => {
    const actual = await run(t, async () => {
      const { dialog } = await startDialog();
      const [voided] = await Promise.all([dialog.ask("late-question Book it?"), dialog.ask("hello")]);
      const [error, none] = [await captureError(dialog.send({ text: "yes", answering: voided })), await dialog.question()];
      const asked = await dialog.ask("question Book it now?");
      const open = await dialog.question();
      const answer = await dialog.ask({ text: "yes", answering: open });
      return { flags: [voided, asked].map((e) => [e.isQuestion, e.isVoidQuestion]), status: error.status, questions: [none, open?.text, await dialog.question()], answer: answer.text };
    });
    assert.deepEqual(actual, { flags: [[false, true], [true, false]], status: 422, questions: [undefined, "Book it now?", undefined], answer: "true" });
  });

  test("bad input gets an error that names the cause, and the client goes on", async (t) => {
    const actual = await run(t, async () => {
      const { client, dialog } = await startDialog({ maxBody: 1000 });
      const wrong = (value: unknown) => value as never;
      const failures = [
        acp.createClient({ transports: [wrong("quic")] }),
        acp.createClient({ certificateHashes: ["abc"] }),
        acp.createClient({ wasmUrl: "/missing.wasm" }),
        client.initiate("example.org"),
        client.initiate(address, { ttl: -1 }),
        client.open("nonsense"),
        client.open(crypto.randomUUID()),
        dialog.send(wrong(undefined)),
        dialog.send({ text: wrong(7n) }),
        dialog.send({ body: wrong("text") }),
        dialog.send({ text: wrong(() => {}) }),
        dialog.send({ assets: [wrong(null)] }),
        dialog.send("x".repeat(1001)),
        dialog.attach(wrong("name.txt")),
        Array.fromAsync(dialog.events({ after: NaN })),
        dialog.send("x", { signal: wrong(new AbortController()) }),
        dialog.send({ text: "yes", answering: wrong(2) }),
      ].map(captureError);
      return { messages: (await Promise.all(failures)).map((f) => `${f.code} ${f.message}`), reply: (await dialog.ask("fine")).seq };
    });
    const expected = [
      /^argument .*"quic" is neither/, /^argument .*certificateHashes\[0\].*64 hexadecimal/, /^failed .*missing\.wasm/, /address/,
      /^argument .*ttl/, /^argument .*id:/, /^refused .*404/, /^argument .*a message is/, /^argument .*text must be of type string/,
      /^argument .*body must be of class Uint8Array/, /^argument .*plain data/, /^argument .*assets\[0\] is missing/, /^refused .*413.*1000/,
      /^argument .*file must be of class Blob/, /^argument .*after/, /^argument .*signal must be an AbortSignal/,
      /^argument .*answering must be the entry/,
    ];
    actual.messages.forEach((message, i) => assert.match(message, expected[i]!));
    assert.equal(actual.reply, 2);
  });
});
