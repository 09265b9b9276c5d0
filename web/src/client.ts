import { Bridge, Remote } from "./bridge.js";
import { callForDialog, type Dialog } from "./dialog.js";
import { AcpError } from "./error.js";
import type { CallOptions, ClientOptions, DialogInfo, DialogOptions, DialogPage, ListOptions } from "./types.js";

/**
 * Starts a client. The first call in a browser makes its key, which later ones find again.
 * It immediately resumes sending what an earlier page left pending. Any number of tabs may each have one.
 */
export async function createClient(options: ClientOptions = {}): Promise<Client> {
  if (!globalThis.isSecureContext) {
    throw new AcpError("failed", "acp: a client runs in a browser, on a page from https or from localhost");
  }
  const { wasmUrl = new URL("./acp.wasm", import.meta.url), persist = true, token, certificateHashes, ...rest } = options;
  if (token != null && typeof token !== "function") throw new AcpError("argument", "acp: token must be a function");
  const hashSource = typeof certificateHashes === "function" ? certificateHashes : undefined;
  const bridge = new Bridge({ token, certificateHashes: hashSource });
  try {
    await bridge.start(wasmUrl);
    const { handle, identity } = await new Remote(bridge, 0).call<{ handle: number; identity: string }>("createClient", {
      ...rest,
      database: rest.database ?? "acp",
      transports: rest.transports ?? ["webtransport", "websocket"],
      certificateHashes: hashSource ? undefined : certificateHashes,
      functions: { token: !!token, certificateHashes: !!hashSource },
    });
    // The browser may refuse, or ask the user, so the client does not wait for the result.
    if (persist) navigator.storage?.persist?.().catch(() => {});
    return new Client(bridge, bridge.remote(handle), identity);
  } catch (error) {
    bridge.stop("closed", "acp: closed");
    throw error;
  }
}

/** Acts for the person at this browser. It reconnects and catches up by itself. */
export class Client {
  /** The did:key by which agents know this browser. */
  readonly identity: string;
  readonly #bridge: Bridge;
  readonly #remote: Remote;
  /** The arguments that make each call that of a view. */
  readonly #scope?: { forUser: string };
  #closed?: Promise<void>;

  /** @internal */
  constructor(bridge: Bridge, remote: Remote, identity: string, scope?: { forUser: string }) {
    this.identity = identity;
    this.#bridge = bridge;
    this.#remote = remote;
    this.#scope = scope;
  }

  /**
   * Returns a view that finds only the dialogs that were begun or fetched through a view for this user.
   * `user` is the page's own name for the person, of 1 to 2,048 bytes. It is stored and passed to `token`, and never sent.
   */
  forUser(user: string): Client {
    if (typeof user !== "string") throw new AcpError("argument", "acp: user must be of type string");
    return new Client(this.#bridge, this.#remote, this.identity, { forUser: user });
  }

  /** Erases this browser's copy of a view's dialogs, or else of all, with what is pending. The server keeps the dialogs. */
  eraseLocal(options?: CallOptions): Promise<void> {
    return this.#remote.call("eraseLocal", { ...options, ...this.#scope });
  }

  /** Begins a dialog with the agent at an address, and resolves once it is active. It keeps trying until then. */
  initiate(address: string, options?: DialogOptions): Promise<Dialog> {
    return this.#openDialog("initiate", { ...options, address });
  }

  /** Is `initiate` that does not wait. It works offline, and the dialog takes messages at once. */
  compose(address: string, options?: DialogOptions): Promise<Dialog> {
    return this.#openDialog("compose", { ...options, address });
  }

  /** Opens a dialog on the server, and resolves once it has caught up. This browser need not have it yet. */
  resume(address: string, id: string, options?: CallOptions): Promise<Dialog> {
    return this.#openDialog("resume", { ...options, address, id });
  }

  /** Is `resume` that fetches only the last `count` entries (1 to 10,000) if this browser has none. `Dialog.readBefore` fetches earlier ones. */
  resumeRecent(address: string, id: string, count: number, options?: CallOptions): Promise<Dialog> {
    return this.#openDialog("resumeRecent", { ...options, address, id, count });
  }

  /** Is `resume` that does not wait. It works offline, for a dialog that this browser has. */
  open(id: string, options?: CallOptions): Promise<Dialog> {
    return this.#openDialog("open", { ...options, id });
  }

  /** Yields the dialogs that this browser has. */
  dialogs(options?: CallOptions): AsyncGenerator<DialogInfo, void, void> {
    return this.#remote.stream("dialogs", { ...options, ...this.#scope });
  }

  /** Gives a page of the owner's dialogs on the server. It keeps trying until the server can be reached. */
  list(address: string, options?: ListOptions): Promise<DialogPage> {
    return this.#remote.call("list", { ...options, ...this.#scope, address });
  }

  /** Is `list` for the dialogs that this browser has, at any address. It works offline. */
  listLocal(options?: ListOptions): Promise<DialogPage> {
    return this.#remote.call("listLocal", { ...options, ...this.#scope });
  }

  /** Yields the dialogs that the server at an address has with this identity or account. */
  discover(address: string, options?: CallOptions): AsyncGenerator<DialogInfo, void, void> {
    return this.#remote.stream("discover", { ...options, ...this.#scope, address });
  }

  /** Suspends all dialogs and frees the client's memory. What is pending stays stored, and turns continue at the server. For a view it does nothing. */
  close(): Promise<void> {
    if (this.#scope) return Promise.resolve();
    const stop = () => this.#bridge.stop("closed", "acp: closed");
    return (this.#closed ??= this.#remote.call("close").then(stop, stop));
  }

  #openDialog(method: string, args: object): Promise<Dialog> {
    return callForDialog(this.#remote, method, { ...args, ...this.#scope });
  }
}
