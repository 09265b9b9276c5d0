import assert from "node:assert/strict";
import { createHash, randomBytes } from "node:crypto";
import { cpSync, readFileSync } from "node:fs";
import { after, before, describe, test, type TestContext } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import type { Browser, Page } from "playwright-core";
import { waitUntilConnected, waitUntilEqual, Example, readHashes, readMessages, readPending, sendMessage, waitForDraft, readVerification } from "./example.ts";
import { launchBrowser, waitTimeout, createTempDirectory, transports } from "./harness.ts";

let browser: Browser;
before(async () => {
  browser = await launchBrowser();
  await (await Example.start()).close();
});
after(() => browser.close());

/** Starts the example, and returns a way to open tabs of a new browser profile on it. No tab may report an error. */
async function setUp(t: TestContext, transport?: string) {
  const [example, profile] = await Promise.all([Example.start(), browser.newContext()]);
  profile.setDefaultTimeout(waitTimeout);
  const errors: unknown[] = [];
  profile.on("weberror", (error) => errors.push(error.error()));
  t.after(async () => {
    for (const page of profile.pages()) errors.push(...(await page.locator("#problem:visible").allTextContents().catch((error) => [error])));
    await Promise.all([profile.close(), example.close()]);
    assert.deepEqual(errors, []);
  });
  const open = async (): Promise<Page> => {
    const page = await profile.newPage();
    await page.goto(example.url + (transport ? `?transport=${transport}` : ""));
    await waitUntilConnected(page);
    if (transport) assert.equal((await page.textContent("#state"))?.toLowerCase(), `connected over ${transport}`);
    return page;
  };
  return { example, network: example.network, open };
}

const count = (n: number) => Array.from({ length: n }, (_, i) => i + 1).join(" ");
const turn = (n: number) => [`count to ${n}`, count(n)];
const describeFile = (name: string, data: Buffer) =>
  `I have read all ${data.length} bytes of ${name}. Its SHA-256 begins with ${createHash("sha256").update(data).digest("hex").slice(0, 12)}.`;
const verified = (entries: number) => ["Chain verified", `${entries} entries, linked and signed`];

for (const transport of transports) {
  describe(transport, { concurrency: 2 }, () => {
    test("reloading in mid-answer loses no word", async (t) => {
      const { open } = await setUp(t, transport);
      const page = await open();
      const me = await page.textContent("#me");
      await sendMessage(page, "count to 10000"); // it continues until it is stopped, however slow the reload
      const before = await waitForDraft(page, " 10 ");
      await page.reload();
      const next = before.trim().split(" ").length + 20;
      const after = await waitForDraft(page, ` ${next} `);
      assert.ok(count(10000).startsWith(after), after);
      assert.equal(await page.textContent("#me"), me);

      await page.click("#stop");
      await page.getByText("Stopped: ").waitFor();
      const kept = (await readMessages(page))[1]!;
      assert.ok(kept.startsWith(after) && count(10000).startsWith(kept), kept);

      await sendMessage(page, "count to 40");
      await waitForDraft(page, "1 ");
      await page.reload();
      await waitUntilEqual(() => readMessages(page), ["count to 10000", kept, ...turn(40)]);
      await waitUntilEqual(() => readVerification(page), verified(4));
    });

    test("a message written offline arrives once", async (t) => {
      const { open, network } = await setUp(t, transport);
      const page = await open();
      network.goOffline();
      for (const n of [2, 9, 3]) await sendMessage(page, `count to ${n}`);
      await waitUntilEqual(() => readPending(page), ["count to 2", "count to 9", "count to 3"]);
      await page.reload();
      await page.locator("#pending .message", { hasText: "count to 9" }).getByText("Withdraw").click();
      await waitUntilEqual(() => readPending(page), ["count to 2", "count to 3"]);
      assert.deepEqual(await readMessages(page), []);

      network.goOnline();
      await waitUntilEqual(async () => (await readMessages(page)).sort(), [...turn(2), ...turn(3)].sort());
      await sendMessage(page, "count to 4"); // a second copy would come before its answer
      await page.locator("#entries").getByText(count(4), { exact: true }).waitFor();
      assert.deepEqual(await page.locator("#entries .mine .text").allTextContents(), ["count to 2", "count to 3", "count to 4"]);
      assert.deepEqual(await readPending(page), []);
    });

    test("a message whose receipt was lost is not sent twice", async (t) => {
      const { open, network, example } = await setUp(t, transport);
      const page = await open();
      const stored = () => readFileSync(`${example.data}/agent.db-wal`).length;
      const before = stored();
      network.dropResponses();
      await sendMessage(page, "count to 2");
      await waitUntilEqual(async () => stored() > before, true);
      network.goOffline();
      await page.reload();
      await waitUntilEqual(() => readPending(page), ["count to 2"]);

      network.goOnline();
      await waitUntilEqual(() => readMessages(page), turn(2));
      await sendMessage(page, "count to 3");
      await waitUntilEqual(() => readMessages(page), [...turn(2), ...turn(3)]);
    });

    for (const signal of ["SIGTERM", "SIGKILL"] as const) {
      test(`a server restart after ${signal} goes unnoticed`, async (t) => {
        const { open, example } = await setUp(t, transport);
        const page = await open();
        await page.evaluate(() => {
          const shown: string[] = [];
          const entries = document.getElementById("entries")!;
          const readReply = () => entries.querySelector(".message:not(.mine) .text")?.textContent ?? "";
          new MutationObserver(() => shown.push(readReply())).observe(entries, { childList: true, subtree: true });
          Object.assign(window, { shown });
        });
        await sendMessage(page, "count to 60");
        await waitForDraft(page, " 5 ");
        await example.stop(signal);
        await example.run();
        await waitUntilEqual(() => readMessages(page), turn(60));
        const shown = await page.evaluate<string[]>("shown");
        assert.ok(new Set(shown).size > 2 && shown.every((text, i) => text.startsWith(shown[i - 1] ?? "")), `a word was removed: ${shown.join("|")}`);
        await sendMessage(page, "count to 2");
        await waitUntilEqual(() => readMessages(page), [...turn(60), ...turn(2)]);
        await waitUntilEqual(() => readVerification(page), verified(4));
      });
    }

    test("an upload resumes after the server is killed", async (t) => {
      const { open, example, network } = await setUp(t, transport);
      const page = await open();
      const buffer = randomBytes(5e6);
      await page.setInputFiles("#files", { name: "data.bin", mimeType: "application/octet-stream", buffer });
      await Promise.all([network.waitForBytes(3e5), sendMessage(page, "a file")]);
      await example.stop("SIGKILL");
      await example.run();
      await waitUntilEqual(() => readMessages(page), ["a file", describeFile("data.bin", buffer)]);
    });

    test("two tabs agree", async (t) => {
      const { open, network } = await setUp(t, transport);
      const [one, two] = await Promise.all([open(), open()]); // they race to make the key
      assert.equal(await one.textContent("#me"), await two.textContent("#me"));
      const ask = async (page: Page, ...numbers: number[]) => {
        for (const n of numbers) await sendMessage(page, `count to ${n}`);
      };
      await Promise.all([ask(one, 1, 2, 3), ask(two, 4, 5, 6)]);
      await waitUntilEqual(() => readVerification(one), verified(12));

      network.goOffline();
      await ask(one, 7);
      await ask(two, 8);
      for (const page of [one, two]) await waitUntilEqual(() => readPending(page), ["count to 7", "count to 8"]);
      network.goOnline();
      for (const page of [one, two]) await waitUntilEqual(() => readVerification(page), verified(16));
      assert.deepEqual((await readMessages(one)).sort(), [1, 2, 3, 4, 5, 6, 7, 8].flatMap(turn).sort());
      assert.deepEqual(await readMessages(two), await readMessages(one));
      assert.deepEqual(await readHashes(two), await readHashes(one));

      network.goOffline();
      await ask(one, 9);
      await waitUntilEqual(() => readPending(two), ["count to 9"]);
      await one.close();
      network.goOnline();
      await waitUntilEqual(async () => (await readMessages(two)).slice(16), turn(9));
    });

    test("a server that is restored from a backup gets what it lost again", async (t) => {
      const { open, example } = await setUp(t, transport);
      const page = await open();
      await sendMessage(page, "count to 2");
      await waitUntilEqual(() => readMessages(page), turn(2));
      await example.stop("SIGTERM");
      const backup = createTempDirectory();
      cpSync(example.data, backup, { recursive: true });
      await example.run();
      await sendMessage(page, "count to 3");
      await waitUntilEqual(() => readMessages(page), [...turn(2), ...turn(3)]);
      const lost = (await readHashes(page))[3];

      await example.stop("SIGTERM");
      example.data = backup;
      await example.run();
      await waitUntilEqual(async () => ![undefined, lost].includes((await readHashes(page))[3]), true);
      assert.deepEqual(await readMessages(page), [...turn(2), ...turn(3)]);
    });
  });
}

describe("the page", { concurrency: 2 }, () => {
  test("prefers WebTransport, falls back without UDP, and then tries it again", async (t) => {
    const { open, network } = await setUp(t);
    network.blockUdp = true;
    const page = await open();
    assert.equal(await page.textContent("#state"), "Connected over WebSocket");
    await sendMessage(page, "count to 2");
    await waitUntilEqual(() => readMessages(page), turn(2));
    network.blockUdp = false;
    // On a busy machine WebTransport can miss its head start, so cut the WebSocket until it does not.
    await waitUntilEqual(async () => {
      const state = await page.textContent("#state");
      if (state === "Connected over WebSocket") network.goOnline();
      return state;
    }, "Connected over WebTransport");
  });

  test("shows a turn that a restore has opened again, and can stop it", async (t) => {
    const { open, example } = await setUp(t, "websocket");
    const page = await open();
    await sendMessage(page, "count to 10000");
    await waitForDraft(page, "1 ");
    await example.stop("SIGTERM");
    const backup = createTempDirectory();
    cpSync(example.data, backup, { recursive: true });
    await example.run();
    await page.click("#stop");
    await page.getByText("Stopped: ").waitFor();

    await example.stop("SIGTERM");
    example.data = backup;
    await example.run();
    await waitForDraft(page, "1 ");
    await page.click("#stop");
    await page.getByText("Stopped: ").waitFor();
  });

  for (const [signal, when] of [["SIGKILL", "down"], ["SIGTERM", "down"], ["SIGTERM", "repeating the answer"]] as [NodeJS.Signals, string][]) {
    test(`keeps what was shown if Stop is pressed after ${signal}, while the server is ${when}`, async (t) => {
      const { open, example } = await setUp(t, "websocket");
      const page = await open();
      await sendMessage(page, "count to 10000");
      await waitForDraft(page, " 100 ");
      await example.stop(signal);
      await page.locator("#state[data-state=suspended]").waitFor();
      const shown = await waitForDraft(page, " 100 ");
      if (when !== "down") await example.run().then(() => waitUntilConnected(page)).then(() => sleep(300));
      await page.click("#stop");
      if (when === "down") await example.run();

      await page.getByText("Stopped: cancelled").waitFor();
      const kept = (await readMessages(page))[1]!;
      assert.ok(kept.startsWith(shown) && count(10000).startsWith(kept), `shown: ${shown}\nkept: ${kept}`);
      await page.reload();
      await page.getByText("Stopped: cancelled").waitFor();
      assert.deepEqual(await readMessages(page), ["count to 10000", kept]);
    });
  }

  test("offers answers to an open question, and none to a void one", async (t) => {
    const { open, network } = await setUp(t, "websocket");
    const page = await open();
    const yes = page.getByRole("button", { name: "Yes" });
    network.goOffline();
    for (const text of ["Book a room", "count to 2"]) await sendMessage(page, text);
    await waitUntilEqual(() => readPending(page), ["Book a room", "count to 2"]);
    network.goOnline();
    await page.locator("#entries").getByText(count(2), { exact: true }).waitFor();
    assert.match((await page.textContent("#entries .void"))!, /Shall I book it\?This question is void/);
    assert.equal(await yes.count(), 0);

    await sendMessage(page, "Book a room");
    await yes.waitFor();
    await page.reload();
    await yes.click();
    await page.locator("#entries").getByText("You have approved it").waitFor();
    assert.equal(await yes.count(), 0);
  });

  test("asks before a reload that would lose a large file and the message after it", async (t) => {
    const { open, network } = await setUp(t, "websocket");
    const page = await open();
    network.goOffline();
    const prompts: string[] = [];
    page.on("dialog", (prompt) => (prompts.push(prompt.type()), prompt.dismiss()));
    await page.locator("#text").click(); // a browser asks only after the user has interacted with the page
    const shown = await page.evaluate(async () => {
      const [picker, box] = [document.querySelector<HTMLInputElement>("#files")!, document.querySelector("textarea")!];
      const transfer = new DataTransfer();
      transfer.items.add(new File([new Uint8Array(30e6)], "large.bin"));
      picker.files = transfer.files;
      picker.dispatchEvent(new Event("change"));
      for (box.value of ["first", "second"]) box.form!.requestSubmit();
      await new Promise((resolve) => setTimeout(resolve));
      location.reload();
      return [...document.querySelectorAll("#unsaved .text")].map((view) => view.textContent);
    });
    assert.deepEqual(prompts, ["beforeunload"]);
    assert.deepEqual(shown, ["first", "second"]);
    await waitUntilEqual(() => readPending(page), ["first", "second"]);
    await waitUntilEqual(() => page.locator("#unsaved .message").count(), 0);

    await page.reload();
    await waitUntilEqual(() => readPending(page), ["first", "second"]);
    assert.equal(prompts.length, 1);
  });

  test("keeps messages and file names as text, and gives a file back", async (t) => {
    const { open } = await setUp(t);
    const page = await open();
    const text = `<img src=x onerror="document.title='run'"> <b>é</b>\n  &amp; 🦆`;
    const file = { name: "<i>résumé.html", mimeType: "text/html", buffer: Buffer.from("<script>alert(1)</script>") };
    await page.setInputFiles("#files", file);
    await sendMessage(page, text);
    await waitUntilEqual(() => readMessages(page), [text, describeFile(file.name, file.buffer)]);
    assert.equal(await page.locator("#entries :is(img, b, i)").count(), 0);
    const [download] = await Promise.all([page.waitForEvent("download"), page.click("#entries .file")]);
    assert.deepEqual(readFileSync(await download.path()), file.buffer);
  });

  test("does not call a chain verified whose stored copy was changed", async (t) => {
    const { open } = await setUp(t);
    const page = await open();
    await sendMessage(page, "count to 3");
    await waitUntilEqual(() => readVerification(page), verified(2));
    await page.evaluate(async () => {
      const db = await new Promise<IDBDatabase>((resolve) => (indexedDB.open("acp").onsuccess = (e) => resolve((e.target as IDBOpenDBRequest).result)));
      const transaction = db.transaction("records", "readwrite");
      const first = transaction.objectStore("records").openCursor();
      first.onsuccess = () => {
        const row = first.result!.value as { data: Uint8Array };
        row.data[row.data.lastIndexOf("3".charCodeAt(0))]!++;
        first.result!.update(row);
      };
      await new Promise((resolve) => (transaction.oncomplete = resolve));
    });
    await page.reload();
    await waitUntilEqual(async () => (await readVerification(page))[0], "The chain is broken");
  });
});
