import { AcpError } from "@acp/acp";

/** Returns the element of an id. */
export const $ = <T extends HTMLElement = HTMLElement>(id: string) => document.getElementById(id) as T;

/** Makes an element. A string becomes a text node, so no message is ever read as HTML. */
export function createElement<K extends keyof HTMLElementTagNameMap>(tag: K, className: string, ...children: (Node | string)[]) {
  const created = document.createElement(tag);
  created.className = className;
  created.append(...children);
  return created;
}

export function createButton(className: string, action: () => unknown, ...children: (Node | string)[]): HTMLButtonElement {
  const created = createElement("button", className, ...children);
  created.type = "button";
  setAction(created, action);
  return created;
}

/** Makes a button run an action, and ignore clicks until that has finished. */
export function setAction(button: HTMLElement, action: () => unknown): void {
  button.onclick = async () => {
    if (button.ariaBusy) return;
    button.ariaBusy = "true";
    await runAndShowError(action);
    button.ariaBusy = null;
  };
}

/** Drops the second click of a double click. By then another button may be under the pointer, so disabling the first is not enough. */
export function ignoreDoubleClicks(): void {
  const handleClick = (event: MouseEvent) => {
    if (event.detail < 2 || !(event.target as Element).closest("button")) return;
    event.preventDefault();
    event.stopPropagation();
  };
  addEventListener("click", handleClick, { capture: true });
}

/** Returns a copy of an icon in index.html. */
export const createIcon = (name: string) => $<HTMLTemplateElement>("icons").content.querySelector(`[data-icon=${name}]`)!.cloneNode(true);

export function createIconButton(icon: string, label: string, action: () => unknown): HTMLButtonElement {
  return Object.assign(createButton("icon", action, createIcon(icon)), { ariaLabel: label, title: label });
}

/** Describes one child for `reconcileChildren`. */
export interface Child {
  key: string;
  /** The element is created again when this changes. */
  version?: unknown;
  create(): HTMLElement;
  update?(element: HTMLElement): void;
}

const childByElement = new WeakMap<Element, Child>();

/** Gives `parent` these children. An element that is kept keeps its focus, its selection and its loaded images. */
export function reconcileChildren(parent: HTMLElement, children: Child[]): void {
  const existing = new Map([...parent.children].map((element) => [childByElement.get(element)?.key, element as HTMLElement]));
  const elements = children.map((child) => {
    const previous = existing.get(child.key);
    const element = previous && childByElement.get(previous)!.version === child.version ? previous : child.create();
    childByElement.set(element, child);
    child.update?.(element);
    return element;
  });
  const kept = new Set<Element>(elements);
  for (const element of [...parent.children]) if (!kept.has(element)) element.remove();
  let next = parent.firstElementChild;
  for (const element of elements) {
    if (element === next) next = element.nextElementSibling;
    else parent.insertBefore(element, next);
  }
}

/** Shows a modal form. It resolves with the text of its field, which it has only with `value`, or with undefined if it is dismissed. */
export function showPrompt({ title, detail = "", action, value }: { title: string; detail?: string; action: string; value?: string }): Promise<string | undefined> {
  const [modal, field] = [$<HTMLDialogElement>("prompt"), $<HTMLInputElement>("prompt-value")];
  $("prompt-title").textContent = title;
  $("prompt-detail").textContent = detail;
  $("prompt-confirm").textContent = action;
  $("prompt-cancel").onclick = () => modal.close();
  Object.assign(field, { value: value ?? "", hidden: value === undefined });
  modal.returnValue = "";
  modal.showModal();
  field.select();
  return new Promise((resolve) => (modal.onclose = () => resolve(modal.returnValue ? field.value : undefined)));
}

/** Runs a call that stores a request and then waits for the server. Offline it resolves after a second, and the request stays queued. */
export async function runOrQueue(call: (options: { signal: AbortSignal }) => Promise<unknown>): Promise<void> {
  try {
    await call({ signal: AbortSignal.timeout(1000) });
  } catch (error) {
    if (!(error instanceof AcpError && error.queued)) throw error;
  }
}

/** Runs an action, and shows why if it fails. */
export async function runAndShowError(action: () => unknown): Promise<void> {
  try {
    await action();
  } catch (error) {
    $("problem").textContent = describeError(error);
    $("problem").hidden = false;
  }
}

export function describeError(error: unknown): string {
  if (error instanceof AcpError && error.name === "TimeoutError") return "The server cannot be reached. Try again once you are connected.";
  if (error instanceof AcpError && error.code === "database-replaced") return "This site's data was cleared or upgraded. Reload the page.";
  return error instanceof Error ? error.message : String(error);
}

/** Returns the time for today, and otherwise the date. */
export function formatTime(milliseconds: number): string {
  const date = new Date(milliseconds);
  return date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString([], { timeStyle: "short" }) : date.toLocaleDateString([], { month: "short", day: "numeric" });
}

export function createFileChip(file: { name: string; size: number }, action: () => unknown): HTMLButtonElement {
  const [unit, scale] = file.size < 1e3 ? ["bytes", 1] : file.size < 1e6 ? ["kB", 1e3] : ["MB", 1e6];
  return createButton("file", action, createElement("span", "", file.name || "File"), createElement("small", "", `${+(file.size / scale).toFixed(1)} ${unit}`));
}

export function downloadBlob(blob: Blob, name: string): void {
  const link = Object.assign(createElement("a", ""), { href: URL.createObjectURL(blob), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

export const abbreviateIdentity = (identity: string) => `${identity.slice(0, 16)}…${identity.slice(-4)}`;
