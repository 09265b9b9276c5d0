// The first release: its build, and the keys and format of the fixture that it wrote.
import { execFile } from "node:child_process";
import { createPrivateKey } from "node:crypto";
import { writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { promisify } from "node:util";
import type { Page } from "playwright-core";
import type { DialogInfo } from "../src/index.js";
import { createTempDirectory } from "./harness.ts";

const releaseCommit = "6b55a31";
const run = promisify(execFile);

export const fixtureDirectory = join(import.meta.dirname, "testdata/format1");

/** Builds the released package from the repository's history, and returns its `web` directory. */
export async function buildRelease(): Promise<string> {
  const root = createTempDirectory();
  await run("git", ["archive", "-o", join(root, "source.tar"), releaseCommit], { cwd: join(import.meta.dirname, "../..") });
  await run("tar", ["-xf", "source.tar"], { cwd: root });
  const env = { ...process.env, PATH: `${resolve("node_modules/.bin")}:${process.env.PATH}` };
  await run(process.execPath, ["build.js"], { cwd: join(root, "web"), env });
  return join(root, "web");
}

/** The content of fixture.json. */
export interface Fixture {
  /** When it was written, as `Date.now` gives it. */
  time: number;
  address: string;
  identity: string;
  /** What the released package read from each dialog. */
  dialogs: Record<"open" | "offline" | "terminated", DialogSnapshot>;
  database: DatabaseDump;
}

export interface DialogSnapshot {
  info: DialogInfo;
  entries: { seq: number; type: string; hash: string; signature: string; key: string; text: string; isQuestion: boolean }[];
  pending: { cursor: string; text: string }[];
  /** The bytes of each asset of an entry or a pending message. */
  assets: number[][];
}

/** A database without its key. The `data` of each row is in Base64. */
export interface DatabaseDump {
  version: number;
  tables: { name: string; keyPath: string | null; indexes: { name: string; keyPath: string[] }[]; rows: { key: string | (string | number)[]; value: { data: string } }[] }[];
}

/** Returns the test key whose 32-byte seed repeats `seedByte`. */
function deriveKey(seedByte: number) {
  const pkcs8Prefix = Buffer.from("302e020100300506032b657004220420", "hex");
  return createPrivateKey({ key: Buffer.concat([pkcs8Prefix, Buffer.alloc(32, seedByte)]), format: "der", type: "pkcs8" });
}

export function writeAgentKey(directory: string): void {
  writeFileSync(join(directory, "agent.key"), deriveKey(1).export({ format: "pem", type: "pkcs8" }), { mode: 0o600 });
}

/** Stores the fixture's key in the form that the package does. A generated key could not be dumped. */
export function storeBrowserKey(page: Page): Promise<void> {
  return page.evaluate(async ({ d, ...publicJwk }) => {
    const publicKey = await crypto.subtle.importKey("jwk", publicJwk, "Ed25519", true, ["verify"]);
    const privateKey = await crypto.subtle.importKey("jwk", { ...publicJwk, d }, "Ed25519", false, ["sign"]);
    const db = await getResult(indexedDB.open("acp"));
    await getResult(db.transaction("settings", "readwrite").objectStore("settings").put({ publicKey, privateKey }, "key"));
    db.close();
  }, deriveKey(2).export({ format: "jwk" }) as JsonWebKey);
}

export function dumpDatabase(page: Page): Promise<DatabaseDump> {
  return page.evaluate(async () => {
    const db = await getResult(indexedDB.open("acp"));
    const tables = [];
    for (const name of db.objectStoreNames) {
      const table = db.transaction(name).objectStore(name);
      const indexes = [...table.indexNames].map((name) => ({ name, keyPath: table.index(name).keyPath as string[] }));
      const [keys, values] = name === "settings" ? [[], []] : await Promise.all([getResult(table.getAllKeys()), getResult(table.getAll())]);
      const rows = keys.map((key, i) => ({ key: key as string, value: { ...values[i], data: values[i].data?.toBase64() } }));
      tables.push({ name, keyPath: table.keyPath as string | null, indexes, rows });
    }
    db.close();
    return { version: db.version, tables };
  });
}

export function restoreDatabase(page: Page, dump: DatabaseDump): Promise<void> {
  return page.evaluate(async ({ version, tables }) => {
    const request = indexedDB.open("acp", version);
    request.onupgradeneeded = () => {
      for (const { name, keyPath, indexes, rows } of tables) {
        const table = request.result.createObjectStore(name, { keyPath });
        for (const index of indexes) table.createIndex(index.name, index.keyPath);
        for (const { key, value } of rows) table.add({ ...value, data: Uint8Array.fromBase64(value.data) }, keyPath ? undefined : key);
      }
    };
    (await getResult(request)).close();
  }, dump);
}

/** Reads all that the page's database holds of a dialog, through the page's package. */
export function readSnapshot(page: Page, id: string): Promise<DialogSnapshot> {
  return page.evaluate(async (id) => {
    const client = await acp.createClient({ ...options, signatures: true });
    const dialog = await client.open(id);
    const [info, entries, pending] = [await dialog.info(), await Array.fromAsync(dialog.history()), await dialog.pending()];
    const assets = [...entries, ...pending.map((out) => out.content)].flatMap((content) => content.assets);
    const snapshot = {
      info,
      entries: entries.map(({ seq, type, hash, signature, key, text, isQuestion }) => ({ seq, type, hash, signature, key, text, isQuestion })),
      pending: pending.map(({ cursor, content }) => ({ cursor, text: content.text })),
      assets: await Promise.all(assets.map(async (asset) => [...(await (await dialog.openAsset(asset)).bytes())])),
    };
    await client.close();
    return snapshot;
  }, id);
}
