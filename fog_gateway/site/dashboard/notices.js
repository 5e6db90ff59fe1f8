// Reports the state of each change: in progress, done or failed. A notice outlives the dialog that started it.

import { h, renderInto } from "./dom.js";
import { requestRefresh } from "./router.js";

const SUCCESS_DURATION_MS = 4000;

const region = document.getElementById("notices");
const notices = new Map(); // by key; a notice replaces the previous one of its key

function renderNotices() {
  renderInto(region, [...notices].map(([key, { tone, text }]) =>
    h("p", { "data-key": key, class: tone, role: tone === "bad" ? "alert" : null },
      h("span", {}, text),
      ["bad", "warn"].includes(tone) && h("button", { class: "small", onclick: () => removeNotice(key) }, "OK"))));
}

// Everything outside the top modal dialog is inert, so call this when a dialog opens or closes.
export function moveNoticesToTop() {
  const parent = [...document.querySelectorAll("dialog:modal")].at(-1) ?? document.body;
  if (region.parentNode !== parent) parent.append(region);
}

export function removeNotice(key) {
  notices.delete(key);
  renderNotices();
}

export function showNotice(key, tone, text, recheck) {
  const notice = { tone, text, recheck };
  notices.set(key, notice);
  renderNotices();
  if (tone === "good") setTimeout(() => notices.get(key) === notice && removeNotice(key), SUCCESS_DURATION_MS);
}

export const isPending = (key) => notices.get(key)?.tone === "plain";

// Runs `perform` unless an action with `key` is in progress. Returns {result}, or null if it was skipped or failed.
// After a failure, `recheck` is polled until it returns the text that replaces the error.
export async function runAction({ key, pending = "Saving…", success, failure, recheck }, perform) {
  if (isPending(key)) return null;
  showNotice(key, "plain", pending);
  try {
    const result = await perform();
    showNotice(key, "good", typeof success === "function" ? success(result) : success);
    return { result };
  } catch (error) {
    showNotice(key, "bad", `${failure} ${error.message}`, recheck);
    return null;
  } finally {
    requestRefresh();
  }
}

export function recheckFailures() {
  for (const [key, notice] of notices) {
    notice.recheck?.().then((text) => text && notices.get(key) === notice && showNotice(key, "good", text), () => {});
  }
}
