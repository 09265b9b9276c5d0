// The package's accounts, lists, history, waits and messages.
import assert from "node:assert/strict";
import { after, before, describe, test } from "node:test";
import type { Browser, Page } from "playwright-core";
import type { Conversation, DialogEvent, TokenRequest } from "../src/index.js";
import { launchBrowser, serveDirectory, startAgent, type Agent } from "./harness.ts";
import { openPage } from "./page.ts";

let browser: Browser, site: Awaited<ReturnType<typeof serveDirectory>>, page: Page, plain: Agent, oneTurn: Agent, accounts: Agent;
const pageErrors: Error[] = [];

// The tests share one page, and each has its own database.
before(async () => {
  [browser, site, plain, oneTurn, accounts] = await Promise.all([
    launchBrowser(), serveDirectory("dist"), startAgent("plain"), startAgent("one-turn"), startAgent("accounts"),
  ]);
  page = await openPage(browser, site.url, plain, "webtransport");
  page.on("pageerror", (error) => pageErrors.push(error));
});
after(async () => {
  await Promise.all([browser.close(), site.close(), plain.stop(), oneTurn.stop(), accounts.stop()]);
  assert.deepEqual(pageErrors, []);
});

const describeAgent = ({ address, hash, issuer }: Agent) => ({ address, hash, issuer });

describe("the package", { timeout: 240_000 }, () => {
  for (const hasViews of [true, false]) {
    test(`two people who sign in in turn never see each other's dialogs, ${hasViews ? "with" : "without"} forUser`, async () => {
      const actual = await page.evaluate(async ({ address, hash, issuer, hasViews }) => {
        const signIn = async (name: string) => (await fetch(`${issuer}/sign-in?subject=${name}-${hasViews}`)).text();
        const tokens: Record<string, string> = { alice: await signIn("alice"), bob: await signIn("bob") };
        let currentUser = "alice";
        const requestedUsers = new Set<TokenRequest["user"]>();
        const client = await acp.createClient({
          ...options, database: `accounts-${hasViews}`, certificateHashes: [hash],
          token: (_, { user }) => (requestedUsers.add(user), tokens[user ?? currentUser]!),
        });
        const switchTo = (user: string) => ((currentUser = user), hasViews ? client.forUser(user) : client);
        const countDialogs = async (view: typeof client) =>
          [await Array.fromAsync(view.dialogs()), (await view.listLocal()).dialogs, (await view.list(address)).dialogs, await Array.fromAsync(view.discover(address))].map((list) => list.length);

        const dialog = await switchTo("alice").initiate(address);
        await dialog.ask("a secret");
        const { account } = await dialog.info();
        await dialog.close();

        const bob = switchTo("bob");
        const bobCounts = await countDialogs(bob);
        const errors = [await captureError(bob.open(dialog.id)), await captureError(bob.resume(address, dialog.id)), await captureError(bob.resumeRecent(address, dialog.id, 5))];

        const alice = switchTo("alice");
        const aliceCounts = await countDialogs(alice);
        await (await alice.open(dialog.id)).close();
        await alice.eraseLocal();
        const erasedCounts = await countDialogs(alice);
        const db = await getResult(indexedDB.open(`accounts-${hasViews}`));
        const recordCount = await getResult(db.transaction("records").objectStore("records").count());
        const texts = (await Array.fromAsync((await alice.resume(address, dialog.id)).history())).map((entry) => entry.text);
        await client.close();
        return { account, bobCounts, statuses: errors.map((error) => error.status), aliceCounts, erasedCounts, recordCount, texts, requestedUsers: [...requestedUsers] };
      }, { ...describeAgent(accounts), hasViews });
      assert.deepEqual(actual, {
        account: { issuer: accounts.issuer, subject: `alice-${hasViews}` }, bobCounts: [0, 0, 0, 0], statuses: [404, 404, 404], aliceCounts: [1, 1, 1, 1],
        erasedCounts: [0, 0, 1, 1], recordCount: 0, texts: ["a secret", "a secret"], requestedUsers: hasViews ? ["alice", "bob"] : [undefined],
      });
    });
  }

  test("lists are paged, and have metadata and previews", async () => {
    const actual = await page.evaluate(async () => {
      const { client, dialog: first } = await startDialog({ database: "lists" });
      const [second, third] = [await client.initiate(address), await client.initiate(address)];
      for (const [index, dialog] of [first, second, third].entries()) await dialog.ask(`text ${index}`);
      const firstPage = await client.list(address, { limit: 2 });
      const pages = [firstPage, await client.list(address, { limit: 2, cursor: firstPage.next })];

      await second.updateMetadata({ title: "Lisbon", values: { color: "red", size: "large" } });
      await second.updateMetadata({ archived: true, values: { size: "" } });
      let event: DialogEvent | undefined;
      for await (event of second.events()) if (event.kind === "metadata") break;
      const archived = [await client.list(address, { archived: true }), await client.listLocal({ archived: true })];
      const errors = [await captureError(second.updateMetadata({ title: "x".repeat(257) })), await captureError(second.updateMetadata({ values: { a: 1 as never } }))];
      await client.close();
      return {
        previews: pages.map(({ dialogs }) => dialogs.map((info) => info.preview)), lastCursor: pages[1]!.next, event,
        archived: archived.map(({ dialogs }) => dialogs.map((info) => info.metadata)), errors: errors.map((error) => error.status ?? error.message),
      };
    });
    const metadata = { title: "Lisbon", archived: true, values: { color: "red" } };
    assert.deepEqual(actual, {
      previews: [["text 2", "text 1"], ["text 0"]], lastCursor: "", event: { kind: "metadata", metadata },
      archived: [[metadata], [metadata]], errors: [413, "acp: a must be of type string"],
    });
  });

  test("the last entries open first, earlier ones on demand, and a fork has a prefix", async () => {
    const actual = await page.evaluate(async () => {
      const { client, dialog: original } = await startDialog({ database: "history" });
      for (let index = 1; index <= 6; index++) await original.ask(`${index}`);
      await client.eraseLocal();
      const dialog = await client.resumeRecent(address, original.id, 4);
      const stored = await Array.fromAsync(dialog.history());
      const earlier = await dialog.readBefore(stored[0]!, 3);
      const verified = [(await dialog.info()).partial, (await dialog.verify()).first];

      const firstIds: string[] = [];
      for await (const { messages, hasEarlier, readEarlier } of dialog.conversation()) {
        if (!messages[0] || firstIds.includes(messages[0].id)) continue;
        firstIds.push(messages[0].id);
        if (!hasEarlier) break;
        await readEarlier(5);
      }

      const fork = await dialog.fork(crypto.randomUUID(), 10);
      await fork.ask("edited");
      const { forkOf } = await fork.info();
      const forkInputs = (await Array.fromAsync(fork.history({ from: 9 }))).flatMap((entry) => (entry.type === "input" ? entry.text : []));
      const error = await captureError(dialog.fork(crypto.randomUUID(), undefined as never));
      await client.close();
      return { seqs: [stored, earlier].map((list) => list.map((entry) => entry.seq)), verified, firstIds, forkOf: [forkOf?.dialog === dialog.id, forkOf?.last.seq], forkInputs, error: error.message };
    });
    assert.deepEqual(actual, {
      seqs: [[9, 10, 11, 12], [6, 7, 8]], verified: [true, 9], firstIds: ["input-9", "run-3", "input-1"], forkOf: [true, 10], forkInputs: ["5", "edited"], error: "acp: through is missing",
    });
  });

  test("a wait is listed, answered, cancelled and retried", async () => {
    const actual = await page.evaluate(async () => {
      const { client, dialog } = await startDialog({ database: "waits" });
      const suspended = await dialog.ask("wait Your name?");
      const [wait] = await dialog.waits();
      const cancelled = await dialog.ask({ cancelRun: wait! }).catch((error: InstanceType<typeof acp.AcpError>) => error.entry!);
      const [late, aborted] = [await captureError(dialog.ask({ text: "late", settling: wait })), await captureError(dialog.awaitResult(wait!))];
      const [reopened] = (await dialog.ask({ retryRun: cancelled })).waits;
      const answer = await dialog.send({ text: "Ada", settling: reopened });
      const result = await dialog.awaitResult(reopened!);
      const [kinds, remaining] = [(await Array.fromAsync(dialog.history())).map((entry) => entry.link.kind), await dialog.waits()];
      await client.close();
      return {
        wait: [wait!.run, wait!.name, wait!.question?.text, wait!.deadline! > Date.now(), wait!.entry.hash === suspended.hash],
        late: late.status, aborted: aborted.code, link: answer.link, result: result.text, kinds, remaining,
      };
    });
    assert.deepEqual(actual, {
      wait: [1, "name", "Your name?", true, true], late: 422, aborted: "turn-aborted", link: { kind: "answer", run: 1, wait: "name", seq: 0 }, result: "Hello, Ada",
      kinds: ["none", "waiting", "cancel", "none", "retry", "waiting", "answer", "none"], remaining: [],
    });
  });

  test("a conversation has tool calls and approvals, and drops a discarded stream", async () => {
    const actual = await page.evaluate(async () => {
      const { client, dialog } = await startDialog({ database: "conversation" });
      const [snapshots, kinds] = [dialog.conversation(), new Set<string>()];
      const readUntil = async (matches: (conversation: Conversation) => boolean) => {
        for (;;) {
          const conversation = (await snapshots.next()).value!;
          for (const event of conversation.events) kinds.add(event.kind);
          if (matches(conversation)) return conversation.messages;
        }
      };
      await dialog.send("refund 1042 and 1043");
      const [input, waiting] = await readUntil(({ messages }) => messages[1]?.status === "waiting");
      const requests = waiting!.parts.filter((part) => part.wait);
      for (const [index, { wait }] of requests.entries()) await dialog.ask({ chatParts: [{ type: "approval-response", approved: index === 0 }], settling: wait });
      const [sameInput, done] = await readUntil(({ messages }) => messages[1]?.status === "done");

      await dialog.send("discard a draft");
      const streaming = (await readUntil(({ messages }) => messages[3]?.parts.length === 1))[3]!;
      await dialog.send("next");
      const kept = (await readUntil(({ messages }) => messages[3]?.status === "done"))[3]!;
      await snapshots.return();
      const error = await captureError(dialog.send({ chatParts: [{ type: "poem" } as never] }));
      await client.close();
      return {
        prompts: requests.map((part) => part.prompt), isReused: input === sameInput, hasDiscard: kinds.has("discard"), error: error.message,
        calls: done!.parts.flatMap(({ part, state }) => (part.type === "tool-call" ? [[part.name, part.input, state]] : [])),
        streams: [streaming, kept].map((message) => message.parts.map(({ part, isStreaming }) => [part, isStreaming])),
      };
    });
    assert.deepEqual(actual, {
      prompts: ["Refund order 1042?", "Refund order 1043?"], isReused: true, hasDiscard: true, error: `acp: chatParts[0]: chat: unknown part type "poem"`,
      calls: [
        ["find_order", { orderId: "1042" }, "output-available"], ["find_order", { orderId: "1043" }, "output-available"],
        ["refund_order", { orderId: "1042" }, "output-available"], ["refund_order", { orderId: "1043" }, "output-denied"],
      ],
      streams: [[[{ type: "text", text: "a draft" }, true]], [[{ type: "text", text: "kept" }, false]]],
    });
  });

  test("turnQueued reports a busy server, and afterHash a log that lacks the reader's entry", async () => {
    const actual = await page.evaluate(async ({ address, hash }) => {
      const client = await acp.createClient({ ...options, database: "queue", certificateHashes: [hash] });
      const [blocking, dialog] = [await client.initiate(address), await client.initiate(address)];
      const blocker = await blocking.send("hang running");
      await blocker.stream().next();
      const out = await dialog.send("hang queued");
      const queued: DialogEvent[] = [];
      for await (const event of dialog.events()) {
        if (event.kind !== "turnQueued") continue;
        queued.push(event);
        if (!event.isQueued) break;
        await blocker.cancel();
      }
      await dialog.cancel(1);

      const readFirstEvent = async (afterHash: string) => {
        for await (const event of dialog.events({ after: 1, afterHash })) if (event.kind !== "state") return event.kind === "entry" ? event.entry.seq : event;
      };
      const resumed = [await readFirstEvent((await out.wait()).hash), await readFirstEvent((await blocker.wait()).hash)];
      const error = await captureError(readFirstEvent("not a digest"));
      await client.close();
      return { queued, resumed, code: error.code };
    }, describeAgent(oneTurn));
    assert.deepEqual(actual, {
      queued: [true, false].map((isQueued) => ({ kind: "turnQueued", input: 1, isQueued })), resumed: [2, { kind: "rollback", first: 1, last: 1 }], code: "argument",
    });
  });
});
