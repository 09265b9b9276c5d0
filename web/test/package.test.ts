import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { readdirSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { test } from "node:test";
import { promisify } from "node:util";
import { findFreePort, launchBrowser, waitTimeout, createTempDirectory, startProgram, startAgent, transports, getTrustFlag } from "./harness.ts";

const run = (cwd: string, program: string, ...args: string[]) => promisify(execFile)(program, args, { cwd });

test("the packed package works in a new Vite project", async (t) => {
  const [dir, agent] = [createTempDirectory(), await startAgent("plain")];
  const browser = await launchBrowser(getTrustFlag(agent));
  t.after(() => Promise.all([agent.stop(), browser.close()]));

  await run(".", "npm", "pack", "--ignore-scripts", "--pack-destination", dir);
  const [tarball] = readdirSync(dir);
  const files = {
    "package.json": `{ "private": true, "type": "module" }`,
    "tsconfig.json": `{ "compilerOptions": { "strict": true, "noEmit": true, "target": "es2022", "module": "preserve" }, "files": ["main.ts"] }`,
    "index.html": `<!doctype html><body><script type="module" src="/main.ts"></script>`,
    "main.ts": `
      import { createClient, type Transport } from "@acp/acp";
      const client = await createClient({ certificateHashes: ["${agent.hash}"], transports: [location.search.slice(1) as Transport] });
      const dialog = await client.initiate("${agent.address}");
      const question = await dialog.send("drip Two nights in Lisbon");
      for await (const text of question.stream()) document.body.append(text);`,
  };
  for (const [name, text] of Object.entries(files)) writeFileSync(join(dir, name), text);
  await run(dir, "npm", "install", "--no-audit", "--no-fund", "--prefer-offline", `./${tarball}`, "vite@8");
  await run(dir, resolve("node_modules/.bin/tsc"));
  const vite = join(dir, "node_modules/vite/bin/vite.js");
  await run(dir, process.execPath, vite, "build");

  for (const command of ["dev", "preview"]) {
    await t.test(`vite ${command}`, async (t) => {
      const port = await findFreePort();
      const server = await startProgram(/Local/, process.execPath, [vite, command, "--host", "127.0.0.1", "--port", `${port}`], dir);
      t.after(() => server.stop());
      for (const transport of transports) {
        const page = await browser.newPage();
        const failed = new Promise<never>((_, reject) => page.on("pageerror", reject));
        await page.goto(`http://127.0.0.1:${port}/?${transport}`);
        await Promise.race([page.getByText("Lisbon").waitFor({ timeout: waitTimeout }), failed]);
        assert.equal(await page.innerText("body"), "Two nights in Lisbon");
        await page.close();
      }
    });
  }
});
