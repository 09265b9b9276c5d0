import { AcpError, type Dialog, type Entry } from "@acp/acp";
import { $, createElement } from "./dom.js";

const maxLinks = 100;
const labels = { input: "You", output: "Guide", abort: "Stopped", meta: "Note", system: "Server" };

/** Shows the log as the chain that it is. */
export class Chain {
  #tail = 0;
  #first = 1;
  #verified = false;
  #hasUnsignedEntry = false;

  constructor(private readonly signal: AbortSignal) {
    $("chain").replaceChildren();
    this.#showVerification("", "Checking the chain", "");
  }

  /** Checks what was stored. The client checks each later entry before it stores it. */
  async verify(dialog: Dialog): Promise<void> {
    try {
      const { first, tail, signed } = await dialog.verify({ signal: this.signal });
      this.#first = first;
      this.#hasUnsignedEntry ||= signed <= tail.seq - first;
      this.#verified = true;
      this.#showTail(this.#tail);
    } catch (error) {
      this.fail(error);
    }
  }

  fail(error: unknown): void {
    if (this.signal.aborted) return;
    if (!(error instanceof AcpError) || (error.code !== "broken-chain" && error.code !== "damaged")) throw error;
    this.#verified = false;
    this.#showVerification("bad", "The chain is broken", error.message);
  }

  add(entry: Entry): void {
    const link = createElement("li", entry.type, createElement("b", "", `#${entry.seq}`), labels[entry.type], createElement("p", "mono", entry.hash));
    link.value = entry.seq;
    $("chain").append(link);
    this.#hasUnsignedEntry ||= !entry.signature;
    if ($("chain").childElementCount > maxLinks) $("chain").firstElementChild?.remove();
    requestAnimationFrame(() => $("chain").scrollTo(0, $("chain").scrollHeight));
    this.#showTail(entry.seq);
  }

  rollBack(first: number): void {
    for (const link of $("chain").querySelectorAll("li")) if (link.value >= first) link.remove();
    this.#showTail(first - 1);
  }

  #showTail(tail: number): void {
    this.#tail = tail;
    if (!this.#verified || this.signal.aborted) return;
    if (tail === 0) return this.#showVerification("", "No entries yet", "Each will be checked as it arrives");
    const range = this.#first > 1 ? `Entries ${this.#first} to ${tail}` : `${tail} ${tail === 1 ? "entry" : "entries"}`;
    this.#showVerification("good", "Chain verified", `${range}, linked${this.#hasUnsignedEntry ? "" : " and signed"}`);
  }

  #showVerification(className: string, title: string, detail: string): void {
    $("verification").className = className;
    $("verification").replaceChildren(createElement("strong", "", title), createElement("span", "", detail));
  }
}
