import { AcpError, type Client, type Dialog, type DialogInfo } from "@acp/acp";
import { startComposer } from "./composer.js";
import { $, runAndShowError } from "./dom.js";
import { Sidebar } from "./sidebar.js";
import { DialogView, pageLength } from "./view.js";

/** How long the server is asked to keep an unused dialog, in milliseconds. */
const dialogTtl = 30 * 24 * 3600_000;

export const isEmpty = (info: DialogInfo) => info.tail.seq === 0 && info.pending === 0;

/** Shows the dialog that the URL's fragment names. */
export class App {
  readonly composer = startComposer();
  readonly sidebar: Sidebar;
  #viewController = new AbortController();

  constructor(
    readonly client: Client,
    readonly address: string,
  ) {
    this.sidebar = new Sidebar(this);
    onhashchange = () => runAndShowError(() => this.showCurrentDialog());
  }

  get currentId(): string {
    return location.hash.slice(1);
  }

  async showCurrentDialog(): Promise<void> {
    this.closeDialog();
    const { signal } = (this.#viewController = new AbortController());
    if (!this.currentId) {
      const id = await this.#findOrCompose(() => true);
      if (signal.aborted) return;
      history.replaceState(null, "", `#${id}`);
    }
    void this.sidebar.refresh();
    await new DialogView(this, signal).show(this.currentId);
  }

  closeDialog(): void {
    this.#viewController.abort();
  }

  /** Shows an empty dialog. It works offline. */
  async showNewDialog(): Promise<void> {
    await this.composer.waitUntilSaved();
    location.hash = await this.#findOrCompose(isEmpty);
    $("text").focus();
  }

  /** Opens this browser's copy of a dialog, or else fetches its last entries. */
  async openDialog(id: string, signal: AbortSignal): Promise<Dialog> {
    try {
      return await this.client.open(id, { signal });
    } catch (error) {
      if (!(error instanceof AcpError && error.status === 404)) throw error;
      return this.client.resumeRecent(this.address, id, pageLength, { signal });
    }
  }

  /** Returns the ID of the latest usable dialog that matches, or of a new one. The lock makes two tabs create only one. */
  #findOrCompose(matches: (info: DialogInfo) => boolean): Promise<string> {
    return navigator.locks.request("compose a dialog", async () => {
      const { dialogs } = await this.client.listLocal();
      const found = dialogs.find((info) => info.address === this.address && !info.terminated && !info.expired && matches(info));
      if (found) return found.id;
      const dialog = await this.client.compose(this.address, { ttl: dialogTtl });
      await dialog.close();
      return dialog.id;
    });
  }
}
