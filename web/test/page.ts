import type { Browser, BrowserContext, Page } from "playwright-core";
import type * as Acp from "../src/index.js";
import type { Agent } from "./harness.ts";

// What a page from openPage has, for the functions that are evaluated in it.
declare global {
  const acp: typeof Acp;
  const address: string;
  const options: Acp.ClientOptions;
  /** Starts a client with the page's options and any others, and initiates a dialog. */
  function startDialog(more?: Acp.ClientOptions): Promise<{ client: Acp.Client; dialog: Acp.Dialog }>;
  /** Resolves with the result of an IndexedDB request. */
  function getResult<T>(request: IDBRequest<T>): Promise<T>;
  /** Describes the error with which a promise fails. */
  function captureError(promise: Promise<unknown>): Promise<{ code: string; name: string; message: string; status?: number; queued: boolean; text?: string }>;
}

/** Opens an empty page that has the package. A browser gives each a new profile. */
export async function openPage(browser: Browser | BrowserContext, site: string, agent: Agent, ...transports: Acp.Transport[]): Promise<Page> {
  const page = await browser.newPage();
  await page.goto(site);
  await page.evaluate(
    async ({ module, address, options }) => {
      const acp: typeof Acp = await import(module);
      Object.assign(window, {
        acp,
        address,
        options,
        async startDialog(more?: Acp.ClientOptions) {
          const client = await acp.createClient({ ...options, ...more });
          return { client, dialog: await client.initiate(address) };
        },
        getResult: (request: IDBRequest) =>
          new Promise((resolve, reject) => {
            request.onsuccess = () => resolve(request.result);
            request.onerror = () => reject(request.error);
          }),
        captureError: (promise: Promise<unknown>) =>
          promise.then(
            () => Promise.reject(new Error("it did not fail")),
            (error) => {
              if (!(error instanceof acp.AcpError)) throw error;
              const { code, name, message, status, queued, entry } = error;
              return { code, name, message, status, queued, text: entry?.text };
            },
          ),
      });
    },
    { module: `${site}index.js`, address: agent.address, options: { transports, certificateHashes: [agent.hash] } },
  );
  return page;
}
