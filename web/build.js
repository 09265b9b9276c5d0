// Builds dist/: the typed wrapper, the Go client as WebAssembly, and the licences of all that is in it.
import { execFileSync, execSync } from "node:child_process";
import { mkdirSync, readFileSync, readdirSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";

const env = { ...process.env, GOOS: "js", GOARCH: "wasm" };
const go = (...args) => execFileSync("go", args, { env, encoding: "utf8", stdio: ["ignore", "pipe", "inherit"] }).trim();

rmSync("dist", { recursive: true, force: true });
mkdirSync("dist");
execSync("tsc", { stdio: "inherit" });
go("build", "-trimpath", "-buildvcs=false", "-ldflags=-s -w", "-o", "dist/acp.wasm", "./wasm");

// Go's half of the bridge to JavaScript must come from the compiler that built the module.
const goroot = go("env", "GOROOT");
writeFileSync("dist/wasm_exec.js", readFileSync(join(goroot, "lib/wasm/wasm_exec.js")));

const modules = new Set(go("list", "-deps", "-f", "{{with .Module}}{{.Path}}\t{{.Dir}}{{end}}", "./wasm").split("\n"));
const licences = [...modules, `Go\t${goroot}`].map((line) => {
  const [name, dir] = line.split("\t");
  const files = readdirSync(dir).filter((file) => file.startsWith("LICENSE"));
  return `== ${name} ==\n\n${files.map((file) => readFileSync(join(dir, file), "utf8")).join("\n")}`;
});
writeFileSync("dist/LICENSES.txt", licences.join("\n"));
