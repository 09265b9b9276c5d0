// Completes what the Go program sends with what is only for JavaScript: strings and errors.
import { AcpError, type ErrorCode } from "./error.js";
import type { UIMessage } from "./chat.js";
import type { Content, DialogEvent, Entry, Wait } from "./types.js";

export type Raw<T extends Content> = Omit<T, "text" | "assets">;

export interface RawError {
  code: ErrorCode;
  message: string;
  status?: number;
  queued: boolean;
  entry?: Raw<Entry>;
}

/** Returns a decoder that keeps a byte order mark, so that text reads back as it was sent. */
export const createUtf8Decoder = () => new TextDecoder("utf-8", { ignoreBOM: true });

const textDecoder = createUtf8Decoder();
const isText = (contentType: string) => /^text\//i.test(contentType);

export function decodeContent<T extends Raw<Content>>(raw: T): T & Content {
  const texts = raw.parts.filter((part) => !part.asset && isText(part.contentType));
  return { ...raw, text: texts.map((part) => textDecoder.decode(part.body)).join("\n"), assets: raw.parts.flatMap((part) => part.asset ?? []) };
}

export const decodeWait = (raw: Wait): Wait => (raw.question ? { ...raw, question: decodeContent(raw.question) } : raw);

export const decodeEntry = (raw: Raw<Entry>): Entry => ({ ...decodeContent(raw), waits: raw.waits.map(decodeWait) });

export function decodeMessage(raw: UIMessage): UIMessage {
  return { ...raw, waits: raw.waits.map(decodeWait), parts: raw.parts.map((part) => (part.wait ? { ...part, wait: decodeWait(part.wait) } : part)) };
}

export function decodeError(raw: RawError, signal?: AbortSignal): AcpError {
  const cause: unknown = raw.code === "signal" ? signal?.reason : undefined;
  const error = new AcpError(raw.code, raw.message, cause === undefined ? {} : { cause });
  if (cause instanceof DOMException) error.name = cause.name;
  return Object.assign(error, { status: raw.status, queued: raw.queued, entry: raw.entry && decodeEntry(raw.entry) });
}

/** Returns a function that completes the events of one reader. A character may be split between two of them. */
export function createEventDecoder(): (raw: DialogEvent) => DialogEvent {
  const drafts = new Map<string, { input: number; decoder: TextDecoder }>();
  return (event) => {
    if ("error" in event) event.error = event.error ? decodeError(event.error) : undefined;
    switch (event.kind) {
      case "entry":
        for (const [cursor, { input }] of drafts) if (input === event.entry.target) drafts.delete(cursor);
        return { ...event, entry: decodeEntry(event.entry) };
      case "refusal":
        return { ...event, content: decodeContent(event.content) };
      case "progress": {
        if (event.offset === 0) drafts.set(event.cursor, { input: event.input, decoder: createUtf8Decoder() });
        const decoder = isText(event.contentType) ? drafts.get(event.cursor)?.decoder : undefined;
        return { ...event, text: decoder?.decode(event.data, { stream: true }) ?? "" };
      }
      default:
        return event;
    }
  };
}
