// A modal dialog that shows one incident, asset or round over its page.

import { renderSection } from "./components.js";
import { h, renderInto } from "./dom.js";
import { moveNoticesToTop } from "./notices.js";
import { closeDetail } from "./router.js";

export class Drawer {
  detail = null;
  #title = h("h2", { id: "drawer-title" });
  #message = renderSection();
  #body = h("div");
  #closeButton = h("button", { class: "quiet", onclick: closeDetail }, "Close");
  #dialog = h("dialog", {
    class: "drawer",
    "aria-labelledby": "drawer-title",
    onclick: ({ clientX, target }) => void (target === this.#dialog && clientX < target.offsetLeft && closeDetail()),
    // The route closes the dialog. A browser may refuse to cancel a repeated Escape, and then closes it first.
    oncancel(event) {
      event.preventDefault();
      closeDetail();
    },
  }, h("div", { class: "head" }, this.#title, this.#closeButton), this.#message, this.#body);

  constructor() {
    document.body.append(this.#dialog);
  }

  // `detail` is {id, elements, load, getTitle, show}, or null to close the drawer.
  setDetail(detail) {
    this.detail = detail;
    this.#body.replaceChildren(...(detail?.elements ?? []));
    this.#body.hidden = true;
    if (detail) {
      renderInto(this.#title, "Loading…");
      this.#message.hidden = true;
      if (!this.#dialog.open) this.#dialog.showModal();
      this.#dialog.scrollTop = 0;
      this.#closeButton.focus();
    } else {
      this.#dialog.close();
    }
    moveNoticesToTop();
  }

  show(data, site) {
    this.detail.show(data, site);
    renderInto(this.#title, this.detail.getTitle(data));
    this.#message.hidden = true;
    this.#body.hidden = false;
  }

  showError(error) {
    if (this.#body.hidden) renderInto(this.#title, "Cannot be shown");
    renderInto(this.#message, h("p", { class: "error", role: "alert" }, error.message));
    this.#message.hidden = false;
  }
}
