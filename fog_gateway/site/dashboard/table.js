// A table that is refreshed in place. Rows that open a detail hold still while the user may be aiming at one.

import { renderEmptyState } from "./components.js";
import { h, renderInto } from "./dom.js";
import { getRoute, requestRefresh } from "./router.js";

const POINTER_SETTLE_MS = 1000;
let lastPointerTime = -Infinity;

document.addEventListener("pointermove", () => (lastPointerTime = performance.now()));
document.addEventListener("click", ({ target }) => {
  if (!target.closest("a, button, label") && getSelection().isCollapsed) target.closest("tr.clickable")?.querySelector("a").click();
});

export const isPointerOverRows = () => Boolean(document.querySelector("tr.clickable:hover"));
export const isTouchScreen = () => matchMedia("(hover: none)").matches;

// A touch gives no warning, so on a touch screen the rows change only on request.
const mayBeAiming = () => isTouchScreen() || isPointerOverRows() || performance.now() - lastPointerTime < POINTER_SETTLE_MS;

export class TableView {
  element = h("div");
  // The page places this button, which is visible while changes to the list are held back.
  updateButton = h("button", { class: "small primary update", hidden: true, onclick: () => this.#showHeldChanges() });
  items = [];
  #options;
  #emptyMessage;
  #shownQuery = null;

  // Each column is {title, render, class, header}. If `isClickable`, a click on a row follows its first link.
  constructor({ columns, getKey, className, isClickable = false }) {
    this.#options = { columns, getKey: (item) => String(getKey(item)), className, isClickable };
  }

  show(items, emptyMessage) {
    const { getKey, isClickable } = this.#options;
    const { id, query } = getRoute();
    const isHeld = isClickable && this.items.length > 0 && this.#shownQuery === String(query) && (id != null || mayBeAiming());
    const [itemsByKey, shownKeys] = [new Map(items.map((item) => [getKey(item), item])), this.items.map(getKey)];
    const newCount = items.filter((item) => !shownKeys.includes(getKey(item))).length;
    this.updateButton.hidden = !isHeld || String(shownKeys) === String([...itemsByKey.keys()]);
    this.updateButton.textContent = newCount ? `Show ${newCount} new` : "Update";
    this.#emptyMessage = emptyMessage;
    this.#shownQuery = String(query);

    const focusedKey = this.element.contains(document.activeElement) && document.activeElement.closest("tr")?.dataset.key;
    this.items = isHeld ? this.items.map((item) => itemsByKey.get(getKey(item)) ?? item) : items;
    this.render();
    if (focusedKey && !this.element.contains(document.activeElement)) this.#focusNearestRow(shownKeys, shownKeys.indexOf(focusedKey));
  }

  // Lets the next `show` add, remove and move rows.
  release() {
    this.#shownQuery = null;
  }

  render() {
    const { columns, getKey, className, isClickable } = this.#options;
    const renderRow = (item) =>
      h("tr", { "data-key": getKey(item), class: isClickable && "clickable" },
        columns.map((column) => h("td", { "data-title": column.title, class: column.class }, column.render(item) ?? "–")));
    const renderHeader = (column) => h("th", { scope: "col", class: column.class }, column.header?.() ?? column.title);
    renderInto(this.element, this.items.length
      ? h("table", { class: className }, h("thead", {}, h("tr", {}, columns.map(renderHeader))), h("tbody", {}, this.items.map(renderRow)))
      : renderEmptyState(this.#emptyMessage));
  }

  // Focuses the row `offset` after the row `key`.
  focusRow(key, offset = 0) {
    const keys = this.items.map(this.#options.getKey);
    this.#focusNearestRow(keys, keys.includes(key) ? keys.indexOf(key) + offset : 0);
  }

  // Focuses the first row of `keys` from `index` on that is still shown, or else the last one before it.
  #focusNearestRow(keys, index) {
    const rows = new Map([...this.element.querySelectorAll("tbody tr")].map((row) => [row.dataset.key, row]));
    const key = [...keys.slice(index), ...keys.slice(0, index).reverse()].find((key) => rows.has(key));
    (rows.get(key)?.querySelector("a, button") ?? this.#getHeading()).focus();
  }

  #getHeading() {
    return this.element.closest(".card").querySelector("h2");
  }

  #showHeldChanges() {
    this.#getHeading().focus();
    this.release();
    requestRefresh();
  }
}

// The last column of a table whose rows have buttons for an operator.
export const createActionsColumn = (render) => ({
  title: "Actions",
  header: () => h("span", { class: "visually-hidden" }, "Actions"),
  class: "actions-cell operator-only",
  render: (item) => render(item) || "",
});
