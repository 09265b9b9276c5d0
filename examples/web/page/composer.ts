import { $, runAndShowError, createElement, createFileChip } from "./dom.js";

type Send = (text: string, files: File[]) => Promise<void>;

export interface Composer {
  /** Sets where messages go. Without `send` the person can still write, and the draft stays. */
  setTarget(send?: Send): void;
  /** Resolves once the messages that were submitted so far are stored. */
  waitUntilSaved(): Promise<void>;
}

/** Passes what the person writes to the target. If that fails, the text and the files come back. */
export function startComposer(): Composer {
  let target: Send | undefined;
  const [form, box, picker] = [$<HTMLFormElement>("composer"), $<HTMLTextAreaElement>("text"), $<HTMLInputElement>("files")];
  let chosen: File[] = [];
  const choose = (files: File[]) => {
    chosen = files;
    const chips = files.map((file) => createFileChip(file, () => choose(chosen.filter((other) => other !== file))));
    $("chosen").replaceChildren(...chips.map((chip) => Object.assign(chip, { title: "Remove" })));
  };

  let sending = Promise.resolve(); // a large file must not let a later message overtake its own
  const submit = (send: Send, text: string, files: File[]) => {
    $("problem").hidden = true;
    const chips = files.map((file) => createFileChip(file, () => {}));
    const view = createElement("div", "message mine", ...chips, createElement("p", "text", text), createElement("p", "note", "Saving in this browser"));
    $("unsaved").append(view);
    sending = sending.then(() =>
      runAndShowError(async () => {
        try {
          await send(text, files);
        } catch (error) {
          box.value = [text, box.value].filter(Boolean).join("\n");
          choose([...files, ...chosen]);
          throw error;
        } finally {
          view.remove();
        }
      }),
    );
  };

  form.onsubmit = (event) => {
    event.preventDefault();
    if (!target || (!box.value.trim() && chosen.length === 0)) return;
    submit(target, box.value, chosen);
    box.value = "";
    choose([]);
  };
  box.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  };
  $("attach").onclick = () => picker.click();
  picker.onchange = () => {
    choose([...chosen, ...(picker.files ?? [])]);
    picker.value = "";
    box.focus();
  };
  for (const suggestion of $("suggestions").querySelectorAll("button")) suggestion.onclick = () => target && submit(target, suggestion.textContent, []);
  return {
    setTarget(send) {
      target = send;
      $<HTMLButtonElement>("send").disabled = !send;
    },
    waitUntilSaved: () => sending,
  };
}
