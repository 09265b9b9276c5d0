import type { Dialog, DialogEvent, DialogInfo, Entry, Link, Message, Outgoing, UIMessage } from "@acp/acp";
import { $, createButton, createElement, formatTime, reconcileChildren, type Child } from "./dom.js";
import { describeAsset, createText, describePart, type PartContext } from "./parts.js";

interface Actions {
  send(message: Message): Promise<void>;
  /** Sends `text` with the files of `input` in a fork that ends before `input`. */
  resend(input: UIMessage, text: string): Promise<void>;
  onPendingChange(): Promise<void>;
}

/** For pending inputs that direct a run. */
const linkLabels: Partial<Record<Link["kind"], string>> = { answer: "Your answer", cancel: "Cancel the request", retry: "Try again" };

const getText = (message: UIMessage) => message.parts.map(({ part }) => (part.type === "text" ? part.text : "")).join("");

/** Shows the messages: those in the log, the replies that are being written, and those that wait to be sent. */
export class Thread {
  #messages: UIMessage[] = [];
  #pending: Outgoing[] = [];
  #info?: DialogInfo;
  #editedId?: string;
  readonly #loggedCursors = new Set<string>();
  readonly #questionsByCursor = new Map<string, Entry>();
  readonly #queuedInputs = new Set<number>();
  readonly #stoppingInputs = new Set<number>();
  readonly #fractionByAssetRef = new Map<string, number>();
  /** The connection was lost in this turn. If the turn runs again, what was shown stays for as long as it is repeated. */
  #isInterrupted = false;
  #shownStream?: { messageId: string; partIndex: number; text: string };

  constructor(
    private readonly dialog: Dialog,
    private readonly actions: Actions,
  ) {}

  showMessages(messages: UIMessage[], events: DialogEvent[]): void {
    this.#messages = messages;
    for (const event of events) this.#applyEvent(event);
    this.#render();
  }

  showStoredState(info: DialogInfo, pending: Outgoing[]): void {
    [this.#info, this.#pending] = [info, pending];
    this.#render();
  }

  /** Returns false if the turn of `input` is already being stopped. */
  markStopping(input: number): boolean {
    if (this.#stoppingInputs.has(input)) return false;
    this.#stoppingInputs.add(input);
    this.#render();
    return true;
  }

  #applyEvent(event: DialogEvent): void {
    switch (event.kind) {
      case "entry": {
        const { entry } = event;
        this.#loggedCursors.add(entry.cursor);
        if (entry.isQuestion || entry.isVoidQuestion) this.#questionsByCursor.set(entry.cursor, entry);
        this.#queuedInputs.delete(entry.target);
        this.#stoppingInputs.delete(entry.target);
        if (entry.target || entry.link.kind === "discard") [this.#isInterrupted, this.#shownStream] = [false, undefined];
        break;
      }
      case "state":
        if (event.state !== "active") this.#isInterrupted ||= this.#messages.some(({ status }) => status === "running");
        break;
      case "rollback":
        this.#loggedCursors.clear(); // what the server has lost is pending again
        break;
      case "turnQueued":
        this.#queuedInputs[event.isQueued ? "add" : "delete"](event.input);
        break;
      case "transfer":
        this.#fractionByAssetRef.set(event.ref, event.size ? event.done / event.size : 1);
    }
  }

  #render(): void {
    const pending = this.#pending.filter((out) => !this.#loggedCursors.has(out.cursor));
    const context: PartContext = {
      dialog: this.dialog,
      send: this.actions.send,
      fractionByAssetRef: this.#fractionByAssetRef,
      isAnswered: (wait) => pending.some(({ link, error }) => !error && link.run === wait.run && (link.kind === "cancel" || link.wait === wait.name)),
    };
    const messages = this.#addPlaceholder(this.#messages);
    const children = messages.map((message, index): Child => {
      const isLast = index === messages.length - 1 && pending.length === 0;
      return { key: message.id, create: () => createElement("div", "message"), update: (view) => this.#updateMessage(view, message, isLast, context) };
    });
    const forkOf = this.#info?.forkOf;
    const forkIndex = forkOf ? messages.findIndex((message) => message.seq > forkOf.last.seq) : -1;
    if (forkOf && forkIndex >= 0) children.splice(forkIndex, 0, { key: "forkOf", create: () => createForkNotice(forkOf.dialog) });
    reconcileChildren($("entries"), children);
    reconcileChildren($("pending"), pending.map((out) => this.#describePending(out, context)));
  }

  /** A run has no message before its first output, so this adds an empty one. */
  #addPlaceholder(messages: UIMessage[]): UIMessage[] {
    const run = this.#info?.open[0];
    const index = messages.findLastIndex((message) => message.run === run);
    if (run === undefined || index < 0 || messages[index]!.role === "assistant") return messages;
    return messages.toSpliced(index + 1, 0, { id: `run-${run}`, role: "assistant", seq: run, run, status: "running", error: "", parts: [], waits: [] });
  }

  #updateMessage(view: HTMLElement, message: UIMessage, isLast: boolean, context: PartContext): void {
    const question = this.#questionsByCursor.get(message.parts.at(-1)?.id ?? "");
    view.className = ["message", { user: "mine", system: "system", assistant: "" }[message.role], question?.isVoidQuestion ? "void" : ""].join(" ").trim();
    if (message.id === this.#editedId) return reconcileChildren(view, [{ key: "editor", create: () => this.#createEditor(message) }]);

    const parts = message.status === "running" ? this.#getRunningParts(message) : message.parts;
    const children = parts.flatMap((part) => describePart(part, context) ?? []);
    // A file is shown above the text that was sent with it.
    if (message.role === "user") children.sort((a, b) => Number(b.isFile) - Number(a.isFile));
    const extras: Child[] = [];
    if (question?.isQuestion && isLast) extras.push({ key: "answers", create: () => this.#createAnswers(question) });
    const note = question?.isVoidQuestion ? "This question is void: you had already sent another message" : this.#getNote(message);
    const buttons = this.#getButtons(message, isLast, context);
    const create = () => createElement("p", `note ${message.status}`, ...(note ? [createElement("span", "", note)] : []), ...buttons.map(([label, action]) => createButton("", action, label)));
    extras.push({ key: "note", version: [note, message.seq, message.abort?.hash, message.waits[0]?.entry.hash, ...buttons.map(([label]) => label)].join(), create });
    reconcileChildren(view, [...children, ...extras]);
  }

  /** Returns the committed parts and then the streams, of which there is always at least an empty one. */
  #getRunningParts({ id, parts }: UIMessage): UIMessage["parts"] {
    const partIndex = parts.filter((part) => !part.isStreaming).length;
    const stream = parts[partIndex]?.part ?? { type: "text", text: "" };
    if (stream.type !== "text") return parts;
    const kept = this.#isInterrupted ? this.#shownStream : undefined;
    const text = kept?.messageId === id && kept.partIndex === partIndex && kept.text.startsWith(stream.text) ? kept.text : stream.text;
    if (text) this.#shownStream = { messageId: id, partIndex, text };
    return parts.toSpliced(partIndex, 1, { id: "stream", part: { type: "text", text }, isStreaming: true });
  }

  #getNote({ role, status, error, time, waits }: UIMessage): string {
    const input = this.#info?.open[0] ?? 0;
    switch (status) {
      case "running":
        if (this.#stoppingInputs.has(input)) return "Stopping";
        return this.#queuedInputs.has(input) ? "The server is busy. Your message is in its queue." : "";
      case "waiting":
        return waits.some((wait) => wait.question) ? "Waiting for your answer" : "Waiting. This continues by itself.";
      case "cancelled":
        return `Stopped: ${error}`;
      case "failed":
        return `Failed: ${error}`;
      case "done":
        return role === "assistant" || !time ? "" : formatTime(time);
    }
  }

  #getButtons(message: UIMessage, isLast: boolean, { isAnswered }: PartContext): [label: string, action: () => unknown][] {
    const { send, resend } = this.actions;
    const { role, status, abort, waits: [wait] } = message;
    if (this.#info?.terminated || this.#info?.expired || role === "system" || status === "running") return [];
    if (role === "user") return [["Edit", () => this.#setEditedId(message.id)]];
    if (wait) return isAnswered(wait) ? [] : [["Cancel", () => send({ cancelRun: wait })]];
    if (abort && isLast) return [["Try again", () => send({ retryRun: abort })]];
    const input = this.#messages.find((other) => other.role === "user" && other.seq === message.run);
    return input ? [["Regenerate", () => resend(input, getText(input))]] : [];
  }

  #setEditedId(id?: string): void {
    this.#editedId = id;
    this.#render();
    $("entries").querySelector("textarea")?.focus();
  }

  #createEditor(message: UIMessage): HTMLElement {
    const box = Object.assign(createElement("textarea", ""), { value: getText(message), ariaLabel: "Edited message" });
    const save = createButton("primary", () => box.value.trim() && this.actions.resend(message, box.value), "Save and send");
    box.onkeydown = (event) => {
      if (event.key === "Escape") this.#setEditedId();
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      save.click();
    };
    return createElement("div", "editor", box, createElement("div", "answers", createButton("", () => this.#setEditedId(), "Cancel"), save));
  }

  #createAnswers(question: Entry): HTMLElement {
    return createElement("div", "answers", ...["Yes", "No"].map((text) => createButton("", () => this.actions.send({ text, answering: question }), text)));
  }

  #describePending(out: Outgoing, context: PartContext): Child {
    const withdraw = () => out.cancel().then(this.actions.onPendingChange);
    const text = out.link.kind === "answer" && out.content.text ? out.content.text : (linkLabels[out.link.kind] ?? out.content.text);
    const note = out.error ? `Not sent: ${out.error.message}` : "Pending, and safe in this browser";
    const children: Child[] = [
      ...out.content.assets.map((asset, index) => ({ key: `${index}`, ...describeAsset(asset, context, true) })),
      { key: "text", create: () => createText(text) },
      { key: "note", create: () => createElement("p", "note", createElement("span", "", note), createButton("", withdraw, out.error ? "Dismiss" : "Withdraw")) },
    ];
    return { key: out.cursor, version: note, create: () => createElement("div", `message mine ${out.error ? "failed" : ""}`), update: (view) => reconcileChildren(view, children) };
  }
}

function createForkNotice(sourceId: string): HTMLElement {
  return createElement("p", "notice", "Branched here from ", Object.assign(createElement("a", "", "an earlier version"), { href: `#${sourceId}` }));
}
