import type { Entry } from "./types.js";

/** What went wrong. */
export type ErrorCode =
  /** The protocol refuses it, here or at the server: see `status`. */
  | "refused"
  /** The turn was cancelled or failed: see `entry`. */
  | "turn-aborted"
  /** The call's signal was aborted. The error has the reason as its cause, and that reason's name. */
  | "signal"
  /** The message was cancelled before it entered the log. */
  | "withdrawn"
  /** The turn ran again, and its answer, in `entry`, does not continue what was streamed. */
  | "rewritten"
  /** The server lost the entry, as when it is restored from a backup. */
  | "rolled-back"
  /** The message may be in a part of the log that was discarded. */
  | "outcome-unknown"
  /** A digest, link or signature does not hold. */
  | "broken-chain"
  /** A stored record is not what was written. */
  | "damaged"
  /** The agent is not who it should be. */
  | "identity"
  /** The database did not open in 10 seconds, as when an unresponsive tab prevents its upgrade. */
  | "database-blocked"
  /** The database was deleted, or upgraded by a newer version of this package. Reload the page. */
  | "database-replaced"
  /** The dialog or the client is closed. */
  | "closed"
  /** An argument has the wrong type or form. */
  | "argument"
  /** Anything else, such as a lost connection or a full disk. */
  | "failed";

/** Every error of this package. */
export class AcpError extends Error {
  override name = "AcpError";
  code: ErrorCode;
  /** The protocol's status code, if there was a refusal. */
  status?: number;
  /** The call has stopped waiting, but its work is stored and will still be sent. Do not send it again. */
  queued = false;
  /** The entry that closed the turn. */
  entry?: Entry;

  constructor(code: ErrorCode, message: string, options?: { cause?: unknown }) {
    super(message, options);
    this.code = code;
  }
}
