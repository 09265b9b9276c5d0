// Carries calls to the Go program in the worker. web/wasm/main.go is the other end.
import { decodeError, type RawError } from "./decode.js";
import { AcpError } from "./error.js";
import { UnloadGuard } from "./unload.js";

type Reply = { kind: "yield" | "return"; value: unknown } | { kind: "error"; error: RawError };
type Question = { kind: "question"; option: string; args: never[] };
type Incoming = ((Reply | Question | { kind: "stored" }) & { id: number }) | { kind: "ready" } | { kind: "stopped"; reason: string };

/** The options that are functions, which the Go program asks for values. */
export type Functions = Record<string, ((...args: never[]) => unknown) | undefined>;

/** The arguments of a call. The signal stays on this side. */
type Args = { signal?: AbortSignal; [name: string]: unknown };

/** The methods whose argument would be lost if the page unloaded before they have stored it. */
const storingMethods = new Set(["send", "append", "ask", "attach"]);

async function compile(url: string | URL): Promise<WebAssembly.Module> {
  try {
    return await WebAssembly.compileStreaming(fetch(url));
  } catch {
    // In a private window, Chromium's cache fails one of two tabs that load so large a file at once.
    return WebAssembly.compileStreaming(fetch(url, { cache: "no-store" }));
  }
}

export class Bridge {
  readonly #worker = new Worker(new URL("./worker.js", import.meta.url), { type: "module", name: "acp" });
  readonly #calls = new Map<number, (reply: Reply) => void>();
  readonly #handles = new FinalizationRegistry<number>((id) => this.#worker.postMessage({ kind: "release", id }));
  readonly #unloadGuard = new UnloadGuard();
  readonly #functions: Functions;
  #lastCall = 0;
  #stopped?: RawError;

  constructor(functions: Functions) {
    this.#functions = functions;
  }

  /** Resolves once the Go program takes calls. The module compiles while the worker loads. */
  start(wasmUrl: string | URL): Promise<void> {
    return new Promise((resolve, reject) => {
      const fail = (what: string) => {
        this.stop("failed", what);
        reject(new AcpError("failed", what));
      };
      this.#worker.onerror = (event) => fail(`acp: the worker failed: ${event.message ?? "worker.js could not be loaded"}`);
      this.#worker.onmessage = ({ data }: MessageEvent<Incoming>) => {
        if (data.kind === "ready") resolve();
        else if (data.kind === "stopped") fail(`acp: the client has stopped: ${data.reason}`);
        else if (data.kind === "question") void this.#callFunction(data);
        else if (data.kind === "stored") this.#unloadGuard.remove(data.id);
        else this.#calls.get(data.id)?.(data);
      };
      compile(wasmUrl)
        .then((module) => this.#worker.postMessage(module))
        .catch((error) => fail(`acp: loading ${wasmUrl}: ${error}`));
    });
  }

  /** Ends the worker and every call. */
  stop(code: "closed" | "failed", message: string): void {
    this.#worker.terminate();
    // An open call may have stored its work, and that must not be sent twice.
    const error = { code, message, queued: true };
    for (const handleReply of this.#calls.values()) handleReply({ kind: "error", error });
    this.#stopped ??= { ...error, queued: false };
  }

  async #callFunction({ id, option, args }: Question & { id: number }): Promise<void> {
    try {
      this.#worker.postMessage({ kind: "answer", id, value: { [option]: await this.#functions[option]?.(...args) } });
    } catch (error) {
      this.#worker.postMessage({ kind: "answer", id, error: String(error) });
    }
  }

  /** Returns the Go object of a handle, which lives for as long as the result does. */
  remote(handle: number): Remote {
    const remote = new Remote(this, handle);
    this.#handles.register(remote, handle);
    return remote;
  }

  /** Makes a call, yields what it yields, and returns what it returns. Leaving early aborts it. */
  async *stream<T, R>(target: number, method: string, { signal, ...args }: Args): AsyncGenerator<T, R, void> {
    if (this.#stopped) throw decodeError(this.#stopped);
    // Once the call is under way, its work is done whatever is thrown here.
    if (signal != null && typeof signal.addEventListener !== "function") throw new AcpError("argument", "acp: signal must be an AbortSignal");
    const aborted = { code: "signal", message: "acp: the call's signal was aborted", queued: false } as const;
    if (signal?.aborted) throw decodeError(aborted, signal);

    const id = ++this.#lastCall;
    try {
      this.#worker.postMessage({ kind: "call", id, target, method, args });
    } catch (cause) {
      throw new AcpError("argument", `acp: ${method} takes only plain data: ${cause}`, { cause });
    }
    if (storingMethods.has(method)) this.#unloadGuard.add(id);
    const replies: Reply[] = [];
    let wake = () => {};
    this.#calls.set(id, (reply) => {
      replies.push(reply);
      wake();
    });
    const abort = () => this.#worker.postMessage({ kind: "abort", id });
    signal?.addEventListener("abort", abort);
    let reply: Reply | undefined;
    try {
      for (;;) {
        while (!(reply = replies.shift())) await new Promise<void>((resolve) => (wake = resolve));
        if (reply.kind === "error") throw decodeError(reply.error, signal);
        if (reply.kind === "return") return reply.value as R;
        if (signal?.aborted) throw decodeError({ ...aborted, queued: method === "stream" }, signal);
        this.#worker.postMessage({ kind: "taken", id });
        yield reply.value as T;
      }
    } finally {
      if (reply?.kind === "yield") abort();
      signal?.removeEventListener("abort", abort);
      this.#calls.delete(id);
      this.#unloadGuard.remove(id);
    }
  }
}

/** An object in the Go program. */
export class Remote {
  readonly #bridge: Bridge;
  readonly #handle: number;

  constructor(bridge: Bridge, handle: number) {
    this.#bridge = bridge;
    this.#handle = handle;
  }

  async call<R>(method: string, args: object = {}): Promise<R> {
    return (await this.stream<never, R>(method, args).next()).value;
  }

  // As a generator it keeps this object, and so the handle, until the call has begun.
  async *stream<T, R = void>(method: string, args: object = {}): AsyncGenerator<T, R, void> {
    return yield* this.#bridge.stream(this.#handle, method, args as Args);
  }

  /** Returns another object, whose handle the Go program releases. */
  borrowHandle(handle: number): Remote {
    return new Remote(this.#bridge, handle);
  }

  /** Returns another object, whose handle a call has given. */
  wrapHandle(handle: number): Remote {
    return this.#bridge.remote(handle);
  }
}
