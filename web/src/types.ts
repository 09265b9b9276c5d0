import type { ChatPart } from "./chat.js";
import type { AcpError } from "./error.js";

/** A way to reach an agent. */
export type Transport = "webtransport" | "websocket";

/** Options of `createClient`. */
export interface ClientOptions {
  /** The IndexedDB database for the key, the dialogs and the pending messages. Each is another identity. Default: "acp". */
  database?: string;
  /** Ask the browser not to evict the origin's storage, which holds the key. Some browsers ask the user. Default: true. */
  persist?: boolean;
  /** What to try, in order. Default: WebTransport, then WebSocket. */
  transports?: Transport[];
  /**
   * The SHA-256, in hexadecimal, of each self-signed certificate that WebTransport is to accept in place of
   * the Web PKI. Such certificates last two weeks at most, so a page that stays open should give a function.
   */
  certificateHashes?: string[] | ((address: string) => string[] | Promise<string[]>);
  /** Use WebSocket without TLS to an agent on localhost, 127.0.0.1 or [::1]. For development. */
  plainLoopback?: boolean;
  /** Accept a server whose certificate is valid, without proof of the identity in the address. A SPIFFE ID needs this. */
  trustOrigin?: boolean;
  /** Gives each request a bearer token. It is called every time, so it should cache. While it throws or the server refuses its tokens, calls wait for up to 30 s. */
  token?: (address: string, request: TokenRequest) => string | Promise<string>;
  /** Sign every entry, and refuse any that its author's did:key has not signed. */
  signatures?: boolean;
  /** With `signatures`, false accepts entries that have none, as from an account's device that does not sign. Default: true. */
  requireSignatures?: boolean;
  /** The size of the largest entry to send or accept. Default: 16 MiB. */
  maxBody?: number;
  /** Drop the entries before a checkpoint once both sides have stored it. */
  discard?: boolean;
  /** Where acp.wasm is. Default: beside this module, where bundlers put it. */
  wasmUrl?: string | URL;
}

/** The request for which the option `token` is called. */
export interface TokenRequest {
  /** The dialog's `id`. `Client.discover` and `Client.list` have none. */
  dialog?: string;
  /** The subject that the token must have, once that is known. */
  subject?: string;
  /** Whose token is needed, as given to `Client.forUser`. Throw unless that user is signed in. */
  user?: string;
}

/** A signal ends only the call that it is given to. What that call has stored is still sent. */
export interface CallOptions {
  signal?: AbortSignal;
}

/** Options of a new dialog. */
export interface DialogOptions extends CallOptions {
  /** For how many milliseconds the server should keep the dialog while nobody is attached. Default: 72 hours, or for an account the server's limit. */
  ttl?: number;
  /** The media types that the page supports, such as "image/*". Default: all. */
  modalities?: string[];
  /** The user that the dialog is for. A token of another subject is refused. Default: the subject of the client's token. */
  subject?: string;
}

/** What to send. A string stands for `{ text }`. */
export type Message = string | (MessageFields & AtMostOne<MessagePayloads>);

type AtMostOne<T> = { [K in keyof T]: Partial<Pick<T, K> & Record<Exclude<keyof T, K>, never>> }[keyof T];

/** A message has one of these. With `assets` it may have none. */
export interface MessagePayloads {
  text: string;
  body: Uint8Array;
  /** Parts in the vocabulary of the package chat, such as an approval response. */
  chatParts: ChatPart[];
  /** Cancels the run of this wait. */
  cancelRun: Wait;
  /** Continues the run that this abort entry has ended. The run keeps its steps. */
  retryRun: Position;
}

/** What a message may have beside its payload. */
export interface MessageFields {
  /** Default: text/plain for a text, application/octet-stream for a body. */
  contentType?: string;
  /** Files that `Dialog.attach` has stored. */
  assets?: Asset[];
  /** However often and from whichever tab a key is sent, it makes one entry. Up to 124 visible ASCII characters. */
  key?: string;
  /** Log it without starting a turn. */
  meta?: boolean;
  /** The question that the person saw. The message can answer no other, and is refused if that one is void. */
  answering?: Entry;
  /** The wait that the message answers. It is refused if that wait is not open to this device. */
  settling?: Wait;
}

/** A point at which a run is suspended. */
export interface Wait {
  /** The sequence number of the input with which the run began. */
  run: number;
  name: string;
  /** What the principal is asked. Without one, the server's application or the deadline settles the wait. */
  question?: Content;
  /** When the run continues without an answer, in milliseconds. */
  deadline?: number;
  /** The only device that may answer, or "". */
  device: string;
  /** Why the agent could not use the last answer, or "". */
  problem: string;
  /** The entry that lists the wait. */
  entry: Position;
}

/** Relates an entry to a run or to another entry. A field that its kind does not use is 0 or "". */
export interface Link {
  kind:
    | "none"
    /** It closes a turn of `run`, which suspends: see `Entry.waits`. */
    | "waiting"
    /** An input that answers `wait` of `run`, or a question. */
    | "answer"
    /** The server's input that continues `run`, after a signal or the deadline of `wait`. */
    | "resume"
    /** An input with which the server has begun a run. */
    | "started"
    /** An input that cancels `run`. */
    | "cancel"
    /** An input that continues the run that the abort at `seq` had ended. */
    | "retry"
    /** It closes the turn of an input that the entry at `seq` has answered. */
    | "sharedReply"
    /** A meta entry: the stream with its cursor was discarded. */
    | "discard";
  run: number;
  wait: string;
  seq: number;
}

/** A file that travels beside the log. It is valid only in its own dialog. */
export interface Asset {
  /** The digest of its bytes. */
  ref: string;
  size: number;
  contentType: string;
  /** As its author gave it, or "". */
  name: string;
  /** A URL at which its author says that it is too, or "". It is never fetched. */
  location: string;
}

/** One MIME part: a body, or a reference to an asset. */
export interface Part {
  contentType: string;
  body: Uint8Array;
  asset?: Asset;
}

/** What an entry or a pending message holds. */
export interface Content {
  contentType: string;
  body: Uint8Array;
  /** The parts of a multipart body, or else the body itself. Of an abort, the part of the reply that had been streamed. */
  parts: Part[];
  /** The text/* parts, read as UTF-8. */
  text: string;
  /** The assets among the parts. */
  assets: Asset[];
}

/** One whole event in a dialog's log. */
export interface Entry extends Content {
  seq: number;
  type: "input" | "output" | "meta" | "abort" | "system";
  author: string;
  /** RFC 3339, as its author wrote it. It orders nothing. */
  timestamp: string;
  prev: string;
  hash: string;
  /** "" if it has none. */
  signature: string;
  /** Names the event: its progress, and the `Outgoing` that it was, have the same. */
  cursor: string;
  /** The key that it was sent with, or "". */
  key: string;
  /** The input whose turn it closes, or 0. */
  target: number;
  /** It is a reply that waits for the principal's answer. */
  isQuestion: boolean;
  /** It is a question that cannot be answered, because another input was queued when it was asked. `isQuestion` is then false. */
  isVoidQuestion: boolean;
  /** It lies before a gap, where the chain no longer reaches. */
  unverified: boolean;
  link: Link;
  /** The waits with which it suspends a run. Some may be settled by now. */
  waits: Wait[];
  /** Why an abort ended the turn. */
  reason?: string;
}

/** The state of a dialog. While it is "suspended" the client keeps trying. */
export type State = "idle" | "initiating" | "active" | "suspended" | "aligning" | "terminated";

/** The next part of an event that the agent is still writing. The entry with its cursor has the verified whole. */
export interface Progress {
  kind: "progress";
  /** If a turn runs again, its reply starts over under another. */
  cursor: string;
  /** Whose turn it is. */
  input: number;
  /** It is the answer, and not an event before that. */
  reply: boolean;
  contentType: string;
  offset: number;
  data: Uint8Array;
  /** The characters that this part completes, if the type is text/*. */
  text: string;
}

/** What `Dialog.events` yields. */
export type DialogEvent =
  | { kind: "entry"; entry: Entry }
  | Progress
  /** The progress with this cursor will not become an entry, so remove it. */
  | { kind: "discard"; cursor: string; input: number }
  /** The metadata at the start, unless it is empty, and after each change. */
  | { kind: "metadata"; metadata: Metadata }
  | { kind: "state"; state: State; transport?: Transport; error?: AcpError }
  /** A message will not enter the log. It stays pending until it is cancelled, or `wait` has thrown its error. */
  | { kind: "refusal"; cursor: string; content: Content; error: AcpError }
  /** `done` of the `size` bytes of an asset have been sent or fetched. */
  | { kind: "transfer"; ref: string; done: number; size: number }
  /** The turn of `input` has begun, or with `isQueued` false has ceased, to wait because the server is busy. */
  | { kind: "turnQueued"; input: number; isQueued: boolean }
  /** The server has lost these entries. The next is `first` again, and this browser's own are sent again. A reader whose `after` lies among them gets this first. */
  | { kind: "rollback"; first: number; last: number }
  /** What lay between two entries was discarded, or `Client.resumeRecent` did not fetch it. */
  | { kind: "gap"; after: number; next: number };

/** A sequence number in a log, with the digest of that entry. */
export interface Position {
  seq: number;
  hash: string;
}

/** Describes a dialog. Times are in milliseconds, as `Date.now` gives them. */
export interface DialogInfo {
  id: string;
  /** Its name for other devices. It differs from `id` only if the answer to the first request was lost. */
  serverId: string;
  address: string;
  /** The subject of the tokens that may use it, or "" if it has none or that is not known yet. */
  subject: string;
  /** The account that owns it. Without one it belongs to this browser's key. */
  account?: Account;
  metadata: Metadata;
  /** The start of the last text input or output. */
  preview: string;
  lastActivity: number;
  /** Where it came from, if it is a fork. */
  forkOf?: ForkPoint;
  created: number;
  updated: number;
  ttl: number;
  modalities: string[];
  tail: Position;
  /** From here on the chain is unbroken. */
  minSeq: number;
  /** This browser has only the last entries, from `Client.resumeRecent`. So it has no transcript. */
  partial: boolean;
  /** The inputs whose turn is not closed. */
  open: number[];
  /** How many messages have yet to enter the log. */
  pending: number;
  terminated: boolean;
  /** The server no longer knew it when last asked. */
  expired: boolean;
}

/** A person who owns dialogs on any number of devices. */
export interface Account {
  issuer: string;
  subject: string;
}

/** Describes a dialog for lists. It is not in the log, and has at most 2 KiB as JSON. */
export interface Metadata {
  /** Up to 256 bytes, without control characters. */
  title: string;
  archived: boolean;
  /** The application's own, with up to 32 keys. */
  values: Record<string, string>;
}

/** Changes the fields that it has. An empty member of `values` removes its key. */
export type MetadataUpdate = Partial<Metadata>;

/** The source of a fork, and the last entry that was copied. */
export interface ForkPoint {
  dialog: string;
  last: Position;
}

/** Selects a page of a list of dialogs. */
export interface ListOptions extends CallOptions {
  /** List the archived dialogs in place of the others. */
  archived?: boolean;
  /** Default: 50; at most 200. */
  limit?: number;
  /** The `next` of the previous page. */
  cursor?: string;
}

/** Part of a list of dialogs, the most recently active first. It may be short though more follow. */
export interface DialogPage {
  dialogs: DialogInfo[];
  /** The cursor of the next page, or "" if there is none. */
  next: string;
}

/** What `Dialog.verify` has checked: the entries from `first` to `tail`. */
export interface Verification {
  first: number;
  tail: Position;
  /** How many signatures were checked, which takes the option `signatures` and a dialog that is not partial. */
  signed: number;
}

/** One unit of live media. A number that is skipped was lost or late. */
export interface Frame {
  track: string;
  number: number;
  data: Uint8Array;
}
