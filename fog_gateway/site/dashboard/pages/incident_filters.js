// The filters of the incident list. Their values are in the URL, under the names that the API uses.

import { renderOptions } from "../components.js";
import { h, renderInto } from "../dom.js";
import { getRoute, setFilters } from "../router.js";
import { createSearchField } from "../search.js";

const SELECT_LABELS = { class: "Class", severity: "Severity", sensor: "Sensor", active: "State", verdict: "Verdict" };
const FIXED_CHOICES = {
  severity: [["high", "High"], ["medium", "Medium"], ["low", "Low"]],
  active: [["true", "Active"], ["false", "Not active"]],
  verdict: [["none", "To review"], ["confirm", "Confirmed"], ["correct", "Corrected"], ["dismiss", "Dismissed"], ["false-alarm", "False alarm"]],
};
const FILTER_NAMES = [...Object.keys(SELECT_LABELS), "address", "asset"];

// Returns the URL's filters, without those whose value is not one of their choices.
export function getFilters() {
  const isValid = (name, value) => FIXED_CHOICES[name]?.some(([choice]) => choice === value) ?? Boolean(value);
  return Object.fromEntries([...getRoute().query].filter(([name, value]) => FILTER_NAMES.includes(name) && isValid(name, value)));
}

export function createFilterBar() {
  const search = createSearchField("address", "Address", "IP, subnet or MAC", { asset: "" }); // The API takes only one of the two.
  const selects = Object.entries(SELECT_LABELS).map(([name, label]) =>
    h("select", { name, "aria-label": label, onchange: ({ target }) => setFilters({ [name]: target.value }) }));
  // On a narrow screen, this button shows and hides the selects.
  const toggle = h("button", { class: "toggle", "aria-expanded": "false", onclick() {
    toggle.ariaExpanded = String(toggle.ariaExpanded === "false");
  } });
  const clearButton = h("button", { class: "quiet", onclick() {
    setFilters(Object.fromEntries(FILTER_NAMES.map((name) => [name, ""])));
    search.input.focus();
  } }, "Clear filters");
  const assetLabel = h("span", { class: "badge plain" });
  let choices = FIXED_CHOICES;

  function syncFromUrl() {
    const filters = getFilters();
    search.syncFromUrl();
    for (const select of selects) {
      const [pairs, value] = [choices[select.name] ?? [], filters[select.name] ?? ""];
      const unlistedPairs = value && !pairs.some(([choice]) => choice === value) ? [[value, value]] : [];
      renderInto(select, renderOptions([["", `Any ${SELECT_LABELS[select.name].toLowerCase()}`], ...pairs, ...unlistedPairs]));
      if (select.value !== value) select.value = value;
    }
    const selectedCount = selects.filter((select) => select.value).length;
    toggle.textContent = selectedCount ? `Filters (${selectedCount})` : "Filters";
    clearButton.hidden = Object.keys(filters).length === 0;
    assetLabel.hidden = !filters.asset;
  }

  return {
    element: h("div", { class: "row filters", role: "search" }, search.input, toggle, h("div", { class: "choices" }, selects), assetLabel, clearButton),
    syncFromUrl,
    show({ classes, sensors }, asset) {
      choices = {
        ...FIXED_CHOICES,
        class: classes.map((name) => [name, name]),
        sensor: sensors.map(({ name, retired }) => [name, retired ? `${name} (retired)` : name]),
      };
      renderInto(assetLabel, `Asset: ${asset?.display_name ?? asset?.addresses[0] ?? getFilters().asset}`);
      syncFromUrl();
    },
  };
}
