import type { Remote } from "./bridge.js";
import type { Conversation, UIMessage } from "./chat.js";
import { decodeContent, decodeEntry, decodeError, decodeMessage, decodeWait, createEventDecoder, createUtf8Decoder, type Raw, type RawError } from "./decode.js";
import { AcpError } from "./error.js";
import type { Asset, CallOptions, Content, DialogEvent, DialogInfo, Entry, Frame, Link, Message, MetadataUpdate, Position, Verification, Wait } from "./types.js";

interface RawOutgoing {
  handle: number;
  cursor: string;
  content: Raw<Content>;
  link: Link;
  error: RawError | null;
}

interface RawConversation {
  handle: number;
  /** A message that has not changed is only its ID. */
  messages: (UIMessage | string)[];
  events: DialogEvent[];
  /** The first entry, if the log has earlier ones. */
  first?: Pick<Entry, "seq" | "prev" | "hash">;
}

/** The types that a browser shows without running anything. */
const inertTypePattern = /^(image\/(png|jpeg|gif|webp|avif)|(audio|video)\/[\w.-]+|text\/plain)\s*(;[^,]*)?$/i;

function encodeMessage(message: Message, options?: CallOptions): object {
  if (typeof message === "string") return { ...options, text: message };
  const { text, body, chatParts, cancelRun, retryRun, contentType, assets, key, meta, answering, settling } = message ?? {};
  const payloads = { text, body, chatParts, cancelRun, retryRun };
  const payloadCount = Object.values(payloads).filter((payload) => payload !== undefined).length;
  if (payloadCount > 1 || (payloadCount === 0 && !assets?.length)) {
    throw new AcpError("argument", `acp: a message is a string, or an object with assets or with one of ${Object.keys(payloads).join(", ")}`);
  }
  if (answering != null && !answering.hash) throw new AcpError("argument", "acp: answering must be the entry of a question");
  const question = answering && { hash: answering.hash, target: answering.target, contentType: answering.contentType };
  return { ...options, ...payloads, contentType, assets, key, meta, answering: question, settling };
}

async function callForEntry(remote: Remote, method: string, args?: object): Promise<Entry> {
  return decodeEntry(await remote.call<Raw<Entry>>(method, args));
}

/** @internal */
export async function callForDialog(remote: Remote, method: string, args: object): Promise<Dialog> {
  const { handle, id } = await remote.call<{ handle: number; id: string }>(method, args);
  return new Dialog(remote.wrapHandle(handle), id);
}

/** The person's side of a dialog. It stays usable while connections come and go. */
export class Dialog {
  /** Its name in this browser, for `Client.open`. */
  readonly id: string;
  readonly #remote: Remote;

  /** @internal */
  constructor(remote: Remote, id: string) {
    this.id = id;
    this.#remote = remote;
  }

  /** Stores a message and resolves at once, online or not. Messages enter the log in order, each exactly once, even after a reload. */
  async send(message: Message, options?: CallOptions): Promise<Outgoing> {
    return new Outgoing(this.#remote, await this.#remote.call("send", encodeMessage(message, options)));
  }

  /** Is `send` and `Outgoing.wait`: it gives the message's entry once the server has committed it. */
  async append(message: Message, options?: CallOptions): Promise<Entry> {
    return callForEntry(this.#remote, "append", encodeMessage(message, options));
  }

  /** Is `send` and `Outgoing.answer`: it gives the agent's reply. */
  async ask(message: Message, options?: CallOptions): Promise<Entry> {
    return callForEntry(this.#remote, "ask", encodeMessage(message, options));
  }

  /** Stops the turn of an input, and gives the entry that closed it: an abort, or the reply if that came first. */
  cancel(input: number, options?: CallOptions): Promise<Entry> {
    return callForEntry(this.#remote, "cancel", { ...options, input });
  }

  /** Gives the messages of all tabs that are not in the log: those that wait, and those that have failed. */
  async pending(options?: CallOptions): Promise<Outgoing[]> {
    return (await this.#remote.call<RawOutgoing[]>("pending", options)).map((raw) => new Outgoing(this.#remote, raw));
  }

  /** Gives the question that the next message can answer, if there is one. Any later input, from any device, ends a question. */
  async question(options?: CallOptions): Promise<Entry | undefined> {
    const raw = await this.#remote.call<Raw<Entry> | null>("question", options);
    return raw ? decodeEntry(raw) : undefined;
  }

  /** Asks the server for the open waits of the dialog's runs, the oldest run first. */
  async waits(options?: CallOptions): Promise<Wait[]> {
    return (await this.#remote.call<Wait[]>("waits", options)).map(decodeWait);
  }

  /** Gives the entry that ends the run of a wait, however often that suspends again. If the run is aborted it throws "turn-aborted". */
  awaitResult(wait: Wait, options?: CallOptions): Promise<Entry> {
    return callForEntry(this.#remote, "awaitResult", { ...options, wait });
  }

  /**
   * Yields the entries after a sequence number, the present state, and then what happens. A slow reader
   * blocks no other reader and misses no entry. It ends after the last entry of a terminated dialog.
   * With `afterHash`, the digest of the entry `after`, it starts with a rollback exactly if the log no longer has that entry.
   */
  async *events(options?: CallOptions & { after?: number; afterHash?: string }): AsyncGenerator<DialogEvent, void, void> {
    const decode = createEventDecoder();
    for await (const event of this.#remote.stream<DialogEvent>("events", options)) yield decode(event);
  }

  /**
   * Is `events` folded into messages for a user interface. It yields a snapshot after each batch of events.
   * It starts with the last `count` stored entries (default: 200).
   */
  async *conversation(options?: CallOptions & { count?: number }): AsyncGenerator<Conversation, void, void> {
    const decodeEvent = createEventDecoder();
    let messagesById = new Map<string, UIMessage>();
    for await (const raw of this.#remote.stream<RawConversation>("conversation", { ...options, count: options?.count ?? 200 })) {
      const messages = raw.messages.map((message) => (typeof message === "string" ? messagesById.get(message)! : decodeMessage(message)));
      messagesById = new Map(messages.map((message) => [message.id, message]));
      yield {
        messages,
        events: raw.events.map(decodeEvent),
        hasEarlier: raw.first !== undefined,
        readEarlier: async (count, options) => {
          if (raw.first) await this.#remote.borrowHandle(raw.handle).call("readEarlier", { ...options, next: raw.first, count });
        },
      };
    }
  }

  /** Yields the stored entries, by default all of them and the oldest first. */
  async *history(options?: CallOptions & { from?: number; to?: number; reverse?: boolean }): AsyncGenerator<Entry, void, void> {
    for await (const raw of this.#remote.stream<Raw<Entry>>("history", options)) yield decodeEntry(raw);
  }

  /**
   * Gives up to `count` (1 to 1,000) entries before `next`, oldest first, once it has verified that they lead to it.
   * Those that this browser lacks are fetched, and not stored. There are none at the start of the log.
   */
  async readBefore(next: Pick<Entry, "seq" | "prev">, count: number, options?: CallOptions): Promise<Entry[]> {
    return (await this.#remote.call<Raw<Entry>[]>("readBefore", { ...options, next: next && { seq: next.seq, prev: next.prev }, count })).map(decodeEntry);
  }

  /** Changes the metadata here at once, also offline, and resolves when the server has it. */
  updateMetadata(update: MetadataUpdate, options?: CallOptions): Promise<void> {
    return this.#remote.call("updateMetadata", { ...options, update });
  }

  /**
   * Has the server copy the entries up to `through`, with their assets, to a new dialog, and opens that. `id` is from `crypto.randomUUID()`;
   * calls with the same arguments make one fork. To edit or regenerate the input at `seq`, fork through `seq - 1` and send it there.
   */
  fork(id: string, through: number, options?: CallOptions): Promise<Dialog> {
    return callForDialog(this.#remote, "fork", { ...options, id, through });
  }

  /** Describes the dialog as it is stored. */
  info(options?: CallOptions): Promise<DialogInfo> {
    return this.#remote.call("info", options);
  }

  /** Stores a file for a message's `assets`. It works offline, and the upload continues from where it was after a loss or a reload. */
  attach(file: Blob, options?: CallOptions & { name?: string }): Promise<Asset> {
    const name = options?.name ?? (file instanceof File ? file.name : "");
    return this.#remote.call("attach", { ...options, file, name, contentType: file?.type || "application/octet-stream" });
  }

  /**
   * Gives an asset, which is fetched and verified if this browser lacks it. A type that could run a script
   * on this page's origin, such as HTML or SVG, becomes application/octet-stream.
   */
  async openAsset(asset: Asset, options?: CallOptions): Promise<File> {
    const blob = await this.#remote.call<Blob>("openAsset", { ...options, asset });
    return new File([blob], asset.name, { type: inertTypePattern.test(asset.contentType) ? asset.contentType : "application/octet-stream" });
  }

  /** Checks the stored chain again, as each entry was checked when it arrived. It throws for the first bad one. */
  verify(options?: CallOptions): Promise<Verification> {
    return this.#remote.call("verify", options);
  }

  /** Gives the chain as a file that anyone can check with `acp verify`. */
  transcript(options?: CallOptions): Promise<Blob> {
    return this.#remote.call("transcript", options);
  }

  /** Asks the server for a checkpoint now. */
  checkpoint(options?: CallOptions): Promise<Position> {
    return this.#remote.call("checkpoint", options);
  }

  /** Logs the start of a track of live media to the agent. */
  async startTrack(name: string, contentType: string, options?: CallOptions): Promise<Track> {
    return new Track(this.#remote.wrapHandle(await this.#remote.call("startTrack", { ...options, name, contentType })));
  }

  /** Yields the agent's live media from now on. */
  frames(options?: CallOptions): AsyncGenerator<Frame, void, void> {
    return this.#remote.stream("frames", options);
  }

  /** Ends the dialog, after the messages that are pending. The history stays. */
  terminate(reason = "", options?: CallOptions): Promise<void> {
    return this.#remote.call("terminate", { ...options, reason });
  }

  /** Erases the dialog with its assets: here at once, and on the server as soon as that can be reached. */
  delete(options?: CallOptions): Promise<void> {
    return this.#remote.call("delete", options);
  }

  /** Suspends the dialog once what is pending has been sent. It stops no turn, and the dialog can be opened again. */
  close(): Promise<void> {
    return this.#remote.call("close");
  }
}

/** A message that is stored, on its way into the log. */
export class Outgoing {
  /** The cursor that its entry will have. */
  readonly cursor: string;
  readonly content: Content;
  /** The link that its entry will have. */
  readonly link: Link;
  /** Why it had failed when `Dialog.pending` listed it. */
  readonly error?: AcpError;
  readonly #remote: Remote;

  /** @internal */
  constructor(dialog: Remote, raw: RawOutgoing) {
    this.cursor = raw.cursor;
    this.content = decodeContent(raw.content);
    this.link = raw.link;
    this.error = raw.error ? decodeError(raw.error) : undefined;
    this.#remote = dialog.wrapHandle(raw.handle);
  }

  /** Gives its entry once the server has committed it, or throws why that will never be. */
  wait(options?: CallOptions): Promise<Entry> {
    return callForEntry(this.#remote, "wait", options);
  }

  /** Gives the agent's reply. If the turn is aborted it throws "turn-aborted". */
  answer(options?: CallOptions): Promise<Entry> {
    return callForEntry(this.#remote, "answer", options);
  }

  /** Yields the text of the reply as it is written: in order, exactly, and once, across any loss. It throws as `answer` does. */
  async *stream(options?: CallOptions): AsyncGenerator<string, void, void> {
    const decoder = createUtf8Decoder();
    for await (const data of this.#remote.stream<Uint8Array>("stream", options)) {
      const text = decoder.decode(data, { stream: true });
      if (text) yield text;
    }
    const rest = decoder.decode();
    if (rest) yield rest;
  }

  /** Withdraws the message if it is not in the log, and otherwise stops its turn. It works offline. */
  cancel(options?: CallOptions): Promise<void> {
    return this.#remote.call("cancel", options);
  }
}

/** Sends live media. Frames are never repaired or stored, and late ones are dropped. */
export class Track {
  readonly #remote: Remote;

  /** @internal */
  constructor(remote: Remote) {
    this.#remote = remote;
  }

  /** Sends a frame of at most 960 bytes. */
  send(frame: Uint8Array): Promise<void> {
    return this.#remote.call("send", { frame });
  }

  /** Ends the track, and logs that. */
  stop(options?: CallOptions): Promise<void> {
    return this.#remote.call("stop", options);
  }
}
