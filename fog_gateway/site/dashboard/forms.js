// A modal dialog with one form, which stays open until its change is saved.

import { renderNote, renderOptions } from "./components.js";
import { h } from "./dom.js";
import { isPending, moveNoticesToTop, removeNotice, runAction } from "./notices.js";

const SECONDS_PER_DAY = 86400;
const MAX_NOTE_CHARACTERS = 500;

// [seconds, text] pairs, in which the empty value means never.
export const EXPIRY_CHOICES = [["", "With no expiry"], ...[1, 7, 30, 365].map((days) => [days * SECONDS_PER_DAY, days === 1 ? "For 1 day" : `For ${days} days`])];

const renderField = (label, control, { hint, isHalf }) =>
  h("label", { class: `field ${isHalf ? "half" : ""}` }, label, control, hint && renderNote(hint));

export const renderInputField = (label, name, { hint, isHalf, ...attributes } = {}) =>
  renderField(label, h("input", { name, autocomplete: "off", ...attributes }), { hint, isHalf });

export const renderSelectField = (label, name, pairs, { hint, isHalf, ...attributes } = {}) =>
  renderField(label, h("select", { name, ...attributes }, renderOptions(pairs)), { hint, isHalf });

export const createNoteInput = (attributes) => h("input", { name: "note", maxlength: MAX_NOTE_CHARACTERS, autocomplete: "off", ...attributes });
export const renderNoteField = () => renderField("Note", createNoteInput({ placeholder: "Optional" }), {});

export function openDialog(title, content, { onsubmit, onClose } = {}) {
  const dialog = h("dialog", { class: "form-dialog", "aria-label": title, onclose() {
    moveNoticesToTop();
    dialog.remove();
    onClose?.();
  } }, h("form", { method: "dialog", onsubmit }, h("h2", {}, title), content));
  document.body.append(dialog);
  dialog.showModal();
  moveNoticesToTop();
  return dialog;
}

// `submit` receives the trimmed values by name, with null for an empty one. `action` is the first argument of runAction.
export function openForm({ title, description, fields, submitText, isDestructive, action, submit, onSaved }) {
  let hasFailed = false;
  const dialog = openDialog(title, [
    description && h("p", { class: "muted" }, description),
    fields,
    h("div", { class: "row" },
      h("button", { type: "button", onclick: () => dialog.close() }, "Cancel"),
      h("button", { class: isDestructive ? "danger" : "primary" }, submitText)),
  ], {
    async onsubmit(event) {
      event.preventDefault();
      if (isPending(action.key)) return;
      const values = Object.fromEntries([...new FormData(event.target)].map(([name, value]) => [name, value.trim() || null]));
      const outcome = await runAction(action, () => submit(values));
      hasFailed = !outcome;
      if (!outcome) return;
      dialog.close();
      onSaved?.(outcome.result);
    },
    // An error that the user has seen in the form ends with the form.
    onClose: () => hasFailed && !isPending(action.key) && removeNotice(action.key),
  });
}
