// The types of the Go package chat. docs/chat.md describes them.
import type { Asset, CallOptions, DialogEvent, Position, Wait } from "./types.js";

/** A model's request to run a tool. */
export interface ToolCall {
  type: "tool-call";
  id: string;
  name: string;
  input: unknown;
  /** How many earlier calls of the run had the same name and input. */
  occurrence?: number;
}

/** The outcome of a tool call: an output, an error or a denial. */
export interface ToolResult {
  type: "tool-result";
  callId: string;
  output?: unknown;
  error?: string;
  denied?: boolean;
}

/** The answer to an approval request. */
export interface ApprovalResponse {
  type: "approval-response";
  approved: boolean;
  reason?: string;
}

/** A part of a message, in its tagged JSON form. */
export type ChatPart =
  | { type: "text"; text: string }
  | { type: "reasoning"; text: string }
  | ToolCall
  | ToolResult
  | { type: "approval-request"; prompt: string; call: Omit<ToolCall, "type"> }
  | ApprovalResponse
  | { type: "source"; id?: string; url?: string; title?: string }
  | { type: "usage"; model?: string; inputTokens?: number; outputTokens?: number; reasoningTokens?: number; cachedInputTokens?: number }
  | { type: "data"; value: unknown; name?: string; id?: string }
  /** Its bytes are in `data` as base64, at `url`, or in the asset with `ref` and `size`. A part that was received then has `asset`. */
  | { type: "file"; contentType: string; name?: string; url?: string; data?: string; ref?: string; size?: number; asset?: Asset };

/** The state of a tool call. */
export type ToolState = "input-available" | "approval-requested" | "approval-responded" | "output-available" | "output-error" | "output-denied";

/** A part with its state. A tool call's approval and result are fields of its `UIPart`, and not separate parts. */
export interface UIPart {
  /** Unique in the message. It is the cursor of the part's event, with a suffix if that has several parts. */
  id: string;
  part: ChatPart;
  isStreaming: boolean;
  /** The open wait whose question this part is. For an approval or a tool on the device, `part` is the tool call. */
  wait?: Wait;
  /** The principal's answer to any other question. */
  answer?: ChatPart[];
  /** The ID of the input with `answer`. */
  answerId?: string;
  /** This and the following fields are set only for a tool call. */
  state?: ToolState;
  /** The text of the approval request, or "". */
  prompt?: string;
  approval?: ApprovalResponse;
  result?: ToolResult;
}

/** An input, all the output of one run, or an output outside any turn. */
export interface UIMessage {
  /** The same for every reader of the log. */
  id: string;
  /** An input that the server has started has the role "system". */
  role: "user" | "assistant" | "system";
  /** The sequence number of the entry, or of the run's input. */
  seq: number;
  /** The run that wrote the message or answers it, or 0. */
  run: number;
  /** The time of the entry `seq` in milliseconds, if the conversation has that entry. */
  time?: number;
  status: "running" | "waiting" | "done" | "cancelled" | "failed";
  /** The reason of the abort, or "". */
  error: string;
  /** The entry that aborted the run, for a message's `retryRun`. */
  abort?: Position;
  parts: UIPart[];
  /** The run's open waits, including those that have no question. */
  waits: Wait[];
}

/** A snapshot that `Dialog.conversation` yields. */
export interface Conversation {
  /** In display order. A message that has not changed and is not running is the same object as in the previous snapshot. */
  messages: UIMessage[];
  /** The events since the previous snapshot. `messages` already reflects them. */
  events: DialogEvent[];
  /** The log has entries before those of `messages`. */
  hasEarlier: boolean;
  /** Adds up to `count` (1 to 1,000) earlier entries, as `Dialog.readBefore` reads them. The next snapshot has their messages. */
  readEarlier(count: number, options?: CallOptions): Promise<void>;
}
