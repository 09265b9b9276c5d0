import type { Dialog, DialogInfo, DialogPage } from "@acp/acp";
import { isEmpty, type App } from "./app.js";
import { $, createElement, createIconButton, formatTime, reconcileChildren, runAndShowError, runOrQueue, setAction, showPrompt } from "./dom.js";

/** In milliseconds. The server does not push changes of the list. */
const pollInterval = 30_000;
const refreshDelay = 200;
const serverTimeout = 15_000;
const maxTitleLength = 60;

export const getTitle = (info: DialogInfo) => info.metadata.title || info.preview || "New dialog";

/** Returns the start of a text as a valid title: at most 256 bytes, without control characters. */
export function formatTitle(text: string): string {
  const characters = [...text.toWellFormed().replace(/[\s\p{Cc}]+/gu, " ").trim()];
  return characters.slice(0, maxTitleLength).join("") + (characters.length > maxTitleLength ? "…" : "");
}

/** Lists the dialogs: at once those that this browser has, and then those on the server too. */
export class Sidebar {
  readonly #tabs = new BroadcastChannel("dialogs");
  #refreshController = new AbortController();
  #isRefreshScheduled = false;
  #pageCount = 1;
  #serverList: DialogPage = { dialogs: [], next: "" };
  /** The dialogs that this browser has and the server no longer lists. */
  #unlistedIds = new Set<string>();

  constructor(private readonly app: App) {
    const refreshIfVisible = () => document.hidden || this.scheduleRefresh();
    this.#tabs.onmessage = onfocus = document.onvisibilitychange = refreshIfVisible;
    setInterval(refreshIfVisible, pollInterval);
    setAction($("more-dialogs"), () => (this.#pageCount++, this.refresh()));
  }

  /** Refreshes the list in all tabs. */
  notifyChange(): void {
    this.#tabs.postMessage(null);
    this.scheduleRefresh();
  }

  /** Refreshes after a short delay, so that a burst of changes costs one request. */
  scheduleRefresh(): void {
    if (this.#isRefreshScheduled) return;
    this.#isRefreshScheduled = true;
    setTimeout(() => {
      this.#isRefreshScheduled = false;
      void this.refresh();
    }, refreshDelay);
  }

  refresh(): Promise<void> {
    this.#refreshController.abort();
    const { signal } = (this.#refreshController = new AbortController());
    const { client, address } = this.app;
    return runAndShowError(async () => {
      const local = await this.#readPages((cursor) => client.listLocal({ cursor }));
      local.dialogs = local.dialogs.filter((info) => info.address === address);
      if (signal.aborted) return;
      this.#renderList(this.#serverList, local);
      try {
        const options = { signal: AbortSignal.any([signal, AbortSignal.timeout(serverTimeout)]) };
        this.#serverList = await this.#readPages((cursor) => client.list(address, { ...options, cursor }));
        if (signal.aborted) return;
        const { dialogs, next } = this.#serverList;
        const isUnlisted = (info: DialogInfo) => !next && info.tail.seq > 0 && !dialogs.some(({ id }) => id === info.id);
        this.#unlistedIds = new Set(local.dialogs.filter(isUnlisted).map(({ id }) => id));
        this.#renderList(local, this.#serverList);
        $("list-note").textContent = "";
      } catch {
        if (!signal.aborted) $("list-note").textContent = "The server's list could not be loaded, so this one may be incomplete.";
      }
    });
  }

  async #readPages(readPage: (cursor: string) => Promise<DialogPage>): Promise<DialogPage> {
    let list = await readPage("");
    for (let index = 1; index < this.#pageCount && list.next; index++) {
      const page = await readPage(list.next);
      list = { dialogs: [...list.dialogs, ...page.dialogs], next: page.next };
    }
    return list;
  }

  /** Shows the union of two lists. For a dialog that is in both, `newer` applies. */
  #renderList(older: DialogPage, newer: DialogPage): void {
    const dialogs = [...new Map([...older.dialogs, ...newer.dialogs].map((info) => [info.id, info])).values()]
      .filter((info) => !isEmpty(info))
      .sort((a, b) => b.lastActivity - a.lastActivity);
    reconcileChildren($("dialogs"), dialogs.map((info) => ({ key: info.id, create: () => this.#createItem(info.id), update: (item) => this.#updateItem(item, info) })));
    $("more-dialogs").hidden = !older.next && !newer.next;
    $("no-dialogs").hidden = dialogs.length > 0;
  }

  #createItem(id: string): HTMLElement {
    const title = createElement("span", "title");
    const link = Object.assign(createElement("a", "", title, createElement("small", "")), { href: `#${id}` });
    const rename = createIconButton("edit", "Rename", () => this.#renameDialog(id, title.textContent));
    return createElement("li", "", link, rename, createIconButton("delete", "Delete", () => this.#deleteDialog(id, title.textContent)));
  }

  #updateItem(item: HTMLElement, info: DialogInfo): void {
    item.querySelector("a")!.ariaCurrent = info.id === this.app.currentId ? "page" : null;
    item.querySelector(".title")!.textContent = getTitle(info);
    const detail = info.expired || this.#unlistedIds.has(info.id) ? "Deleted or expired" : info.pending > 0 ? "Not sent yet" : info.preview;
    item.querySelector("small")!.textContent = [formatTime(info.lastActivity), info.forkOf && "Branch", detail].filter(Boolean).join(" · ");
  }

  async #renameDialog(id: string, title: string): Promise<void> {
    const value = await showPrompt({ title: "Rename this dialog", action: "Rename", value: title });
    if (value !== undefined) await this.#changeDialog(id, (dialog) => runOrQueue((options) => dialog.updateMetadata({ title: formatTitle(value) }, options)));
  }

  async #deleteDialog(id: string, title: string): Promise<void> {
    const detail = `“${title}” and its files will be erased, here and on the server.`;
    if ((await showPrompt({ title: "Delete this dialog?", detail, action: "Delete" })) === undefined) return;
    await this.#changeDialog(id, async (dialog) => {
      if (id === this.app.currentId) await this.app.showNewDialog();
      await runOrQueue((options) => dialog.delete(options));
      this.#serverList.dialogs = this.#serverList.dialogs.filter((info) => info.id !== id);
    });
  }

  async #changeDialog(id: string, change: (dialog: Dialog) => Promise<void>): Promise<void> {
    const dialog = await this.app.openDialog(id, AbortSignal.timeout(serverTimeout));
    try {
      await change(dialog);
    } finally {
      await dialog.close();
      this.notifyChange();
    }
  }
}
