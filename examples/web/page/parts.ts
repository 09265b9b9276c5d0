import type { Asset, ChatPart, Dialog, Message, ToolCall, ToolState, UIPart, Wait } from "@acp/acp";
import { createButton, createElement, createFileChip, downloadBlob, type Child } from "./dom.js";

/** In bytes. Larger images wait for a click. */
const maxPreviewSize = 8e6;

const toolStateNames: Record<ToolState, string> = {
  "input-available": "Running",
  "approval-requested": "Needs approval",
  "approval-responded": "Answered",
  "output-available": "Done",
  "output-error": "Failed",
  "output-denied": "Denied",
};

/** What the parts of a thread share. */
export interface PartContext {
  dialog: Dialog;
  send(message: Message): Promise<void>;
  /** How much of each asset has been transferred, from 0 to 1. */
  fractionByAssetRef: Map<string, number>;
  /** Reports whether a pending message settles the wait. */
  isAnswered(wait: Wait): boolean;
}

const formatJson = (value: unknown) => JSON.stringify(value, null, 2);
const joinText = (parts: ChatPart[]) => parts.map((part) => (part.type === "text" ? part.text : formatJson(part))).join("\n");

export const createText = (text: string, className = "text") => Object.assign(createElement("p", className, text), { dir: "auto" });

/** Returns how to show a part, or undefined if it is not shown. */
export function describePart(uiPart: UIPart, context: PartContext): (Child & { isFile: boolean }) | undefined {
  const { id: key, part, isStreaming, state, answer } = uiPart;
  const wait = uiPart.wait && !context.isAnswered(uiPart.wait) ? uiPart.wait : undefined;
  const child = { key, isFile: false, version: [state, wait?.entry.hash, isStreaming, answer?.length].join() };
  switch (part.type) {
    case "text":
    case "reasoning": {
      if (uiPart.wait || answer) return { ...child, create: () => createQuestion(part.text, wait, answer, context) };
      const className = `${part.type}${isStreaming ? " streaming" : ""}`;
      const update = (view: HTMLElement) => void (view.textContent !== part.text && (view.textContent = part.text));
      // A screen reader gets the text once, when it is complete.
      return { ...child, create: () => Object.assign(createText("", className), { ariaHidden: `${isStreaming}` }), update };
    }
    case "tool-call":
      return { ...child, create: () => createToolCall(part, uiPart, wait, context) };
    case "file":
      if (part.asset) return { ...child, isFile: true, ...describeAsset(part.asset, context) };
      return { ...child, create: () => createText(`A file of type ${part.contentType}`, "note") };
    case "source":
      return { ...child, create: () => createText(`Source: ${[part.title, part.url].filter(Boolean).join(", ")}`, "note") };
    case "usage":
      return undefined;
    default:
      return { ...child, create: () => createElement("pre", "tool mono", formatJson(part.type === "data" ? part.value : part)) };
  }
}

function createToolCall(call: ToolCall, { state, prompt, result }: UIPart, wait: Wait | undefined, { send }: PartContext): HTMLElement {
  const summary = createElement("summary", "", createElement("code", "", call.name), createElement("span", `tool-state ${state}`, toolStateNames[state!]));
  const details = createElement("details", "", summary, createElement("pre", "mono", formatJson(call.input)));
  const outcome = result?.error ?? formatJson(result?.output);
  if (outcome) details.append(createElement("pre", "mono", outcome));
  const view = createElement("div", "tool", details);
  if (wait && state === "approval-requested") {
    details.open = true; // the person must see what they approve
    const respond = (approved: boolean) => () => send({ chatParts: [{ type: "approval-response", approved }], settling: wait });
    const buttons = createElement("div", "answers", createButton("", respond(false), "Deny"), createButton("primary", respond(true), "Approve"));
    view.append(createElement("div", "approval", createText(prompt ?? "", "prompt"), buttons));
  }
  return view;
}

/** A wait that asks for text. */
function createQuestion(text: string, wait: Wait | undefined, answer: ChatPart[] | undefined, { send }: PartContext): HTMLElement {
  const view = createElement("div", "tool", createElement("div", "approval", createText(text, "prompt"), answer ? joinText(answer) : ""));
  if (wait) {
    const field = Object.assign(createElement("input", ""), { ariaLabel: "Answer", placeholder: wait.problem });
    view.append(createElement("div", "approval", field, createButton("primary", () => send({ text: field.value, settling: wait }), "Answer")));
  }
  return view;
}

/** Shows a file, with the progress of its transfer. For a pending message that stays after the last byte, which may still be in the browser's buffer. */
export function describeAsset(asset: Asset, { dialog, fractionByAssetRef }: PartContext, isPending = false): Pick<Child, "create" | "update"> {
  return {
    create() {
      const chip = createFileChip(asset, async () => downloadBlob(await dialog.openAsset(asset), asset.name));
      const view = createElement("div", "attachment", chip, Object.assign(createElement("progress", ""), { ariaLabel: `Transfer of ${asset.name}` }));
      if (asset.contentType.startsWith("image/") && asset.size <= maxPreviewSize) {
        const image = Object.assign(new Image(), { alt: asset.name });
        image.onload = () => view.prepend(image);
        image.onerror = () => URL.revokeObjectURL(image.src);
        // Without a preview the chip is still there, and a click on it tells what is wrong.
        dialog.openAsset(asset).then((file) => (image.src = URL.createObjectURL(file)), () => {});
      }
      return view;
    },
    update(view) {
      const fraction = fractionByAssetRef.get(asset.ref);
      Object.assign(view.querySelector("progress")!, { hidden: fraction === undefined || (fraction === 1 && !isPending), value: fraction ?? 0 });
    },
  };
}
