export { Client, createClient } from "./client.js";
export { Dialog, Outgoing, Track } from "./dialog.js";
export { AcpError, type ErrorCode } from "./error.js";
export type * from "./chat.js";
export type * from "./types.js";
