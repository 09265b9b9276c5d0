import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { copyFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { promisify } from "node:util";
import { launchBrowser, createTempDirectory, serveDirectory } from "./harness.ts";

test("the IndexedDB store passes the conformance kit", async (t) => {
  const dir = createTempDirectory();
  await promisify(execFile)("go", ["test", "-c", "-o", join(dir, "test.wasm"), "./internal/idb"], { env: { ...process.env, GOOS: "js", GOARCH: "wasm" } });
  copyFileSync("dist/wasm_exec.js", join(dir, "wasm_exec.js"));
  const [site, browser] = await Promise.all([serveDirectory(dir), launchBrowser()]);
  t.after(() => Promise.all([site.close(), browser.close()]));
  const page = await browser.newPage();
  const output: string[] = [];
  page.on("console", (message) => output.push(message.text()));
  await page.goto(site.url);
  await page.addScriptTag({ url: "wasm_exec.js" });
  const status = await page.evaluate(async () => {
    let status = -1;
    const go = Object.assign(new Go(), { argv: ["test", "-test.v", "-test.timeout=4m"], exit: (code: number) => (status = code) });
    await go.run((await WebAssembly.instantiateStreaming(fetch("test.wasm"), go.importObject)).instance);
    return status;
  });
  const report = output.filter((line) => !line.startsWith("===")).join("\n");
  assert.equal(status, 0, report);
  assert.match(report, /--- PASS: TestStore\/RandomWrites.*--- PASS: TestStore\/BlobsArePurged/s);
});
