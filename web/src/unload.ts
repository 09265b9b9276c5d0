/** Makes the browser ask for confirmation before it unloads the page, while any call has data that is not yet stored. */
export class UnloadGuard {
  readonly #callIds = new Set<number>();
  readonly #listener = (event: Event) => event.preventDefault();

  add(callId: number): void {
    if (this.#callIds.size === 0) addEventListener("beforeunload", this.#listener);
    this.#callIds.add(callId);
  }

  remove(callId: number): void {
    if (this.#callIds.delete(callId) && this.#callIds.size === 0) removeEventListener("beforeunload", this.#listener);
  }
}
