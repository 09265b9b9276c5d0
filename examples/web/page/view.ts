import { AcpError, type Asset, type Conversation, type Dialog, type DialogEvent, type DialogInfo, type Message, type State, type UIMessage } from "@acp/acp";
import type { App } from "./app.js";
import { Chain } from "./chain.js";
import { $, createButton, createElement, downloadBlob, runAndShowError, runOrQueue, setAction } from "./dom.js";
import { formatTitle, getTitle } from "./sidebar.js";
import { Thread } from "./thread.js";

/** How many entries are shown at first, and how many each request for earlier messages adds. */
export const pageLength = 100;
/** In milliseconds, for calls that need the server. */
const serverTimeout = 15_000;

const transportNames = { webtransport: "WebTransport", websocket: "WebSocket" };
const stateNames: Record<State, string> = {
  idle: "Connecting",
  initiating: "Connecting",
  aligning: "Catching up",
  active: "Connected",
  suspended: "Reconnecting",
  terminated: "Ended",
};
const explanations = {
  unknown: "This dialog could not be found. The link may be wrong, or the dialog was deleted, has expired or belongs to someone else.",
  expired: "This dialog is no longer on the server: it has expired, or was deleted on another device. You can still read this browser's copy.",
  deleted: "This dialog was deleted.",
  terminated: "This dialog has ended. You can still read it.",
};

/** The errors of an ID that names no dialog of this person. */
const isUnavailable = (error: unknown) => error instanceof AcpError && (error.status === 403 || error.status === 404 || error.code === "argument");

function showState(state: State, text = stateNames[state], detail = ""): void {
  Object.assign($("state"), { textContent: text, title: detail || text }).dataset.state = state;
}

/** Connects one dialog to the page, until `signal` is aborted. */
export class DialogView {
  readonly #chain: Chain;
  #dialog!: Dialog;
  #thread!: Thread;
  #info!: DialogInfo;
  #tabs!: BroadcastChannel;

  constructor(
    private readonly app: App,
    private readonly signal: AbortSignal,
  ) {
    this.#chain = new Chain(signal);
    app.composer.setTarget(undefined);
    for (const id of ["entries", "pending", "ending", "title"]) $(id).replaceChildren();
    for (const id of ["problem", "welcome", "stop", "earlier", "transcript"]) $(id).hidden = true;
    showState("idle");
  }

  async show(id: string): Promise<void> {
    try {
      this.#dialog = await this.app.openDialog(id, this.signal);
    } catch (error) {
      if (isUnavailable(error) || this.signal.aborted) return this.#showEnding("unknown");
      showState("terminated", "Unavailable");
      throw error;
    }
    // Tabs share the pending messages, and tell each other when to read them again.
    this.#tabs = new BroadcastChannel(id);
    this.#tabs.onmessage = () => this.#readStoredState();
    const close = () => {
      this.#tabs.onmessage = null;
      void runAndShowError(() => this.app.composer.waitUntilSaved().then(() => this.#dialog.close()));
    };
    if (this.signal.aborted) return close();
    this.signal.addEventListener("abort", close);

    try {
      await this.#followConversation();
      this.#showEnding("terminated");
    } catch (error) {
      if (!isUnavailable(error)) return this.#chain.fail(error);
      const info = await this.#dialog.info().catch(() => undefined);
      this.#showEnding(info?.expired ? "expired" : "deleted");
      this.app.sidebar.scheduleRefresh();
    }
  }

  async #followConversation(): Promise<void> {
    const [dialog, { signal }] = [this.#dialog, this];
    this.#info = await dialog.info({ signal });
    this.#thread = new Thread(dialog, {
      send: (message) => this.#send(message),
      resend: (input, text) => this.#resendInFork(input, text),
      onPendingChange: () => this.#notifyPendingChange(),
    });
    this.app.composer.setTarget(async (text, files) => {
      const isFirst = this.#info.tail.seq === 0 && this.#info.pending === 0 && !this.#info.metadata.title;
      await this.#send({ text, assets: await Promise.all(files.map((file) => dialog.attach(file))) });
      if (isFirst) void this.#setFirstTitle(text || files[0]!.name);
      $("scroll").scrollTo(0, 0);
    });
    $("stop").onclick = () => runAndShowError(() => this.#cancelTurn());
    $("transcript").hidden = this.#info.partial;
    setAction($("transcript"), async () => downloadBlob(await dialog.transcript(), `${dialog.id}.acp`));
    void runAndShowError(() => this.#chain.verify(dialog));

    for await (const conversation of dialog.conversation({ count: pageLength, signal })) await this.#showConversation(conversation);
  }

  async #showConversation({ messages, events, hasEarlier, readEarlier }: Conversation): Promise<void> {
    for (const event of events) this.#showEvent(event);
    this.#thread.showMessages(messages, events);
    $("earlier").hidden = !hasEarlier;
    setAction($("earlier"), () => readEarlier(pageLength, { signal: AbortSignal.timeout(serverTimeout) }));
    if (events.every((event) => event.kind === "progress" || event.kind === "transfer")) return;
    await this.#readStoredState();
    this.app.sidebar.scheduleRefresh();
  }

  #showEvent(event: DialogEvent): void {
    if (event.kind === "entry") this.#chain.add(event.entry);
    if (event.kind === "rollback") this.#chain.rollBack(event.first);
    if (event.kind === "state") showState(event.state, event.transport && `Connected over ${transportNames[event.transport]}`, event.error?.message);
  }

  /** Shows what is not in the events: the pending messages, the open turns and the title. */
  async #readStoredState(): Promise<void> {
    // The events report why a read fails.
    const stored = await Promise.all([this.#dialog.info(), this.#dialog.pending()]).catch(() => undefined);
    if (!stored || this.signal.aborted) return;
    const [info, pending] = stored;
    this.#info = info;
    this.#thread.showStoredState(info, pending);
    document.title = $("title").textContent = getTitle(info);
    $("welcome").hidden = info.tail.seq > 0 || pending.length > 0 || info.expired;
    $("stop").hidden = info.open.length === 0 || info.expired;
  }

  #showEnding(reason: keyof typeof explanations): void {
    if (this.signal.aborted) return;
    this.app.composer.setTarget(undefined);
    showState("terminated", reason === "terminated" ? "Ended" : "Unavailable");
    $("welcome").hidden = $("stop").hidden = true;
    if (reason === "unknown" || reason === "deleted") for (const id of ["entries", "pending", "chain", "verification"]) $(id).replaceChildren();
    $("ending").replaceChildren(createElement("p", "", explanations[reason]), createButton("primary", () => this.app.showNewDialog(), "Start a new dialog"));
  }

  async #send(message: Message): Promise<void> {
    await this.#dialog.send(message);
    await this.#notifyPendingChange();
  }

  async #notifyPendingChange(): Promise<void> {
    this.#tabs.postMessage(null);
    await this.#readStoredState();
    this.app.sidebar.notifyChange();
  }

  async #setFirstTitle(text: string): Promise<void> {
    // The list falls back to the preview, so a failure needs no message.
    await runOrQueue((options) => this.#dialog.updateMetadata({ title: formatTitle(text) }, options)).catch(() => {});
  }

  /** Offline, the request is stored and sent later. */
  async #cancelTurn(): Promise<void> {
    const [input] = this.#info.open;
    if (input !== undefined && this.#thread.markStopping(input)) await runOrQueue((options) => this.#dialog.cancel(input, options));
  }

  /** Edits or regenerates. A log never changes, so this sends `text` in a fork that ends before `input`. */
  async #resendInFork(input: UIMessage, text: string): Promise<void> {
    if ($("state").dataset.state !== "active") throw new Error("Editing and regenerating need a connection to the server.");
    const fork = await this.#dialog.fork(crypto.randomUUID(), input.seq - 1, { signal: AbortSignal.timeout(serverTimeout) });
    try {
      const copyAsset = async (asset: Asset) => fork.attach(new File([await this.#dialog.openAsset(asset)], asset.name, { type: asset.contentType }));
      const assets = input.parts.flatMap(({ part }) => (part.type === "file" && part.asset) || []);
      await fork.send({ text, assets: await Promise.all(assets.map(copyAsset)) });
      location.hash = fork.id;
    } finally {
      await fork.close();
    }
  }
}
