// The API pages in one direction only, so the URL holds the cursor of every page up to the current one.

import { h } from "./dom.js";
import { formatNumber } from "./format.js";
import { buildLink, getRoute, navigate } from "./router.js";

const getCursors = () => (getRoute().query.get("cursors") ?? "").split("-").filter((cursor) => /^\d{1,15}$/.test(cursor));

export const getCursor = () => getCursors().at(-1);

export class Pager {
  #label = h("span", { class: "muted" });
  #next = null;
  #isTurning = false; // from a click until that page is shown, so that a double click advances once

  constructor([previousText, nextText] = ["Newer", "Older"]) {
    this.previousButton = h("button", { onclick: () => this.#turnPage(getCursors().slice(0, -1)) }, previousText);
    this.nextButton = h("button", { onclick: () => this.#turnPage([...getCursors(), this.#next]) }, nextText);
    this.element = h("div", { class: "row pager", hidden: true }, this.#label, this.previousButton, this.nextButton);
  }

  show(next) {
    const pageIndex = getCursors().length;
    this.#next = next;
    this.previousButton.disabled = pageIndex === 0;
    this.nextButton.disabled = next == null;
    this.element.hidden = pageIndex === 0 && next == null;
    this.#label.textContent = `Page ${formatNumber(pageIndex + 1)}`;
    if (this.#isTurning) {
      const card = this.element.closest(".card");
      card.querySelector("h2").focus({ preventScroll: true });
      card.scrollIntoView();
    }
    this.#isTurning = false;
  }

  #turnPage(cursors) {
    if (this.#isTurning) return;
    this.#isTurning = true;
    const { page, query } = getRoute();
    query.set("cursors", cursors.join("-"));
    navigate(buildLink(page, null, query));
  }
}
