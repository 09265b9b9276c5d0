// Starts the Go program, which takes the messages from then on. In a worker it keeps its
// globals and its hashing off the page, and its timers run on in a background tab.
import "./wasm_exec.js";

self.onmessage = async ({ data }: MessageEvent<WebAssembly.Module>) => {
  let reason = "it exited, and the console says why";
  try {
    const go = new Go();
    await go.run(await WebAssembly.instantiate(data, go.importObject));
  } catch (error) {
    reason = String(error);
  }
  self.postMessage({ kind: "stopped", reason });
};
