// The test harness: Chromium, programs, and a static server. All traffic stays on loopback.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdtempSync, rmSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { createServer as createTcpServer, type AddressInfo } from "node:net";
import { tmpdir } from "node:os";
import { delimiter, extname, join, resolve } from "node:path";
import { createInterface } from "node:readline";
import { chromium } from "playwright-core";

export const transports = ["webtransport", "websocket"] as const;

/** The timeout of each wait, in milliseconds. It allows for a machine under load. */
export const waitTimeout = 45_000;

/** Returns the options that start the first of `programs` that is on the PATH. */
function getLaunchOptions(programs: string[], args: string[]) {
  const onPath = programs.flatMap((program) => process.env.PATH!.split(delimiter).map((dir) => join(dir, program)));
  const executablePath = process.env.CHROMIUM ?? onPath.find((path) => existsSync(path));
  if (!executablePath) throw new Error("these tests need chromium on the PATH, or its path in CHROMIUM");
  return { executablePath, args: ["--disable-gpu", "--no-proxy-server", getResolverFlag(), ...args] };
}

/** Returns the flag that lets Chromium reach only 127.0.0.1, after any other rules. Of two such flags the later applies. */
export const getResolverFlag = (...rules: string[]) => `--host-resolver-rules=${[...rules, "MAP 127.0.0.1 127.0.0.1", "MAP * ~NOTFOUND"].join()}`;

/** Starts a browser whose profiles are private ones, kept in memory. The headless shell opens a page with a third of the CPU time. */
export const launchBrowser = (...args: string[]) => chromium.launch(getLaunchOptions(["chromium-headless-shell", "chromium"], args));

/** Starts a browser with a profile on disk. */
export const launchProfile = (dir: string, ...args: string[]) => chromium.launchPersistentContext(dir, getLaunchOptions(["chromium"], args));

const tempRoot = mkdtempSync(join(tmpdir(), "acp-web-"));
process.on("exit", () => rmSync(tempRoot, { recursive: true, force: true }));

export const createTempDirectory = () => mkdtempSync(join(tempRoot, "dir-"));

export async function findFreePort(): Promise<number> {
  const server = createTcpServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address() as AddressInfo;
  await once(server.close(), "close");
  return port;
}

export interface Program {
  /** The output line that matched `ready`. */
  line: string;
  stop(signal?: NodeJS.Signals): Promise<void>;
  sendSignal(signal: NodeJS.Signals): void;
}

/** Starts a program, and waits for a line of its output. */
export async function startProgram(ready: RegExp, program: string, args: string[], cwd?: string): Promise<Program> {
  const child = spawn(program, args, { cwd, stdio: ["pipe", "pipe", "inherit"] });
  const exited = once(child, "exit");
  const kill = () => child.kill("SIGKILL");
  process.on("exit", kill);
  const stop = async (signal: NodeJS.Signals = "SIGKILL") => {
    process.off("exit", kill);
    child.kill(signal);
    await exited;
  };
  for await (const line of createInterface(child.stdout)) if (ready.test(line)) return { line, stop, sendSignal: (signal) => void child.kill(signal) };
  throw new Error(`${program} ended before it was ready`);
}

export interface Agent extends Program {
  address: string;
  /** The SHA-256 of its certificate, for WebTransport. */
  hash: string;
  /** The SHA-256 of its certificate's public key, which `getTrustFlag` makes Chromium accept for WebSocket. */
  spki: string;
  /** In accounts mode, these describe its OpenID provider. The audience is also the ID of the provider's client. */
  issuer: string;
  audience: string;
  clientSecret: string;
}

/** Starts test/agent. In strict mode it requires tokens and signatures; in wrong-key mode it cannot prove its identity; in one-turn mode it runs one turn at a time. */
export async function startAgent(mode: "plain" | "strict" | "wrong-key" | "one-turn" | "accounts", dir = createTempDirectory(), port?: number, ...flags: string[]): Promise<Agent> {
  const program = await startProgram(/^{/, resolve("build/bin/agent"), [...flags, dir, `127.0.0.1:${port ?? (await findFreePort())}`, mode]);
  return { ...program, ...JSON.parse(program.line) };
}

export const getTrustFlag = (...agents: Agent[]) => `--ignore-certificate-errors-spki-list=${agents.map((agent) => agent.spki).join()}`;

const types: Record<string, string> = { ".js": "text/javascript", ".wasm": "application/wasm" };

/** Serves a directory, with an empty page at its root. Each of `mounts` is another directory, served under its name. */
export async function serveDirectory(dir: string, mounts: Record<string, string> = {}): Promise<{ url: string; close(): void }> {
  const server = createServer(async (request, response) => {
    const { pathname } = new URL(request.url!, "http://127.0.0.1");
    const [, first = "", ...rest] = pathname.split("/");
    const path = mounts[first] ? join(mounts[first], ...rest) : join(dir, pathname);
    const body = pathname.endsWith("/") ? "<!doctype html>" : await readFile(path).catch(() => undefined);
    const headers = { "Content-Type": types[extname(pathname)] ?? "text/html", "Cache-Control": "max-age=600" };
    response.writeHead(body === undefined ? 404 : 200, headers).end(body);
  }).listen(0, "127.0.0.1");
  await once(server, "listening");
  return { url: `http://127.0.0.1:${(server.address() as AddressInfo).port}/`, close: () => server.close().closeAllConnections() };
}
