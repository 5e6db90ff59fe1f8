// A search field whose value is a filter in the URL. It applies after a pause in typing.

import { h } from "./dom.js";
import { getRoute, setFilters } from "./router.js";

const TYPING_PAUSE_MS = 300;

export function createSearchField(name, label, placeholder, otherChanges = {}) {
  let timer = null;
  const getUrlValue = () => getRoute().query.get(name) ?? "";

  function applyValue() {
    clearTimeout(timer);
    timer = null;
    const isListShown = input.isConnected && getRoute().id == null;
    if (isListShown && input.value.trim() !== getUrlValue()) setFilters({ ...otherChanges, [name]: input.value.trim() });
  }

  const input = h("input", {
    type: "search",
    "aria-label": label,
    placeholder,
    autocomplete: "off",
    spellcheck: "false",
    maxlength: 80,
    oninput() {
      clearTimeout(timer);
      timer = setTimeout(applyValue, TYPING_PAUSE_MS);
    },
    onkeydown(event) {
      if (event.key === "Enter") applyValue();
    },
  });

  return {
    input,
    // Shows the URL's value, unless the user is still typing.
    syncFromUrl() {
      if (timer == null && input.value.trim() !== getUrlValue()) input.value = getUrlValue();
    },
  };
}
