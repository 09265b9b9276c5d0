// Drives examples/web as a person would.
import assert from "node:assert/strict";
import { join, resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { isDeepStrictEqual } from "node:util";
import type { Page } from "playwright-core";
import { Network } from "./network.ts";
import { findFreePort, waitTimeout, createTempDirectory, startProgram, type Program } from "./harness.ts";

let site: string | undefined;

/** The example behind a network of its own. The first builds the page, as it does for a user. */
export class Example {
  data = createTempDirectory();
  url = "";
  network!: Network;
  #flags: string[] = [];
  #program?: Program;

  static async start(...flags: string[]): Promise<Example> {
    const example = new Example();
    const port = await findFreePort();
    example.network = new Network(port);
    const front = await example.network.listen();
    example.url = `http://${front}/`;
    example.#flags = ["-listen", `127.0.0.1:${port}`, "-front", front, ...flags];
    await example.run();
    return example;
  }

  async run(): Promise<void> {
    this.#program = await startProgram(/^Open /, resolve("build/bin/web"), [...this.#flags, "-data", this.data, ...(site ? ["-site", site] : [])]);
    site ??= join(this.data, "site");
  }

  async stop(signal?: NodeJS.Signals): Promise<void> {
    await this.#program?.stop(signal);
  }

  async close(): Promise<void> {
    await this.stop();
    this.network.close();
  }
}

/** Polls `read` until it returns `expected`, for at most `waitTimeout`. */
export async function waitUntilEqual<T>(read: () => Promise<T>, expected: T): Promise<void> {
  const deadline = Date.now() + waitTimeout;
  while (Date.now() < deadline) {
    if (isDeepStrictEqual(await read(), expected)) return;
    await sleep(25);
  }
  assert.deepEqual(await read(), expected);
}

export const waitUntilConnected = (page: Page) => page.locator("#state[data-state=active]").waitFor();
export const readMessages = (page: Page) => page.locator("#entries .text:not(.streaming)").allTextContents();
export const readPending = (page: Page) => page.locator("#pending .text").allTextContents();
export const readTitles = (page: Page) => page.locator("#dialogs .title").allTextContents();
export const readHashes = (page: Page) => page.locator("#chain .mono").allTextContents();
export const readVerification = (page: Page) => page.locator("#verification > *").allTextContents();

/** Waits until the reply that is being written has some text, and returns all that it has. */
export const waitForDraft = async (page: Page, text: string) => (await page.locator("#entries .streaming", { hasText: text }).textContent())!;

export async function sendMessage(page: Page, text: string): Promise<void> {
  await page.locator("#text").fill(text);
  await page.locator("#send").click();
}
