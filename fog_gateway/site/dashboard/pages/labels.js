// The page of the site's exceptions and labels, and of the requests that change them.

import { buildPath, getJson, sendJson } from "../api.js";
import { renderBadge, renderCard, renderNote, renderOperatorButton } from "../components.js";
import { h, renderInto } from "../dom.js";
import { capitalize, formatCount, formatNumber, formatPercent, renderRelativeTime } from "../format.js";
import { renderWithNames } from "../hosts.js";
import { runAction } from "../notices.js";
import { Pager, getCursor } from "../pager.js";
import { buildLink, requestRefresh } from "../router.js";
import { TableView, createActionsColumn } from "../table.js";
import { openCleanPeriodForm, openExceptionForm, openExpiryForm, openMissedAttackForm, openRemovalForm } from "./label_forms.js";

const LABEL_PAGE_SIZE = 25;
const REQUEST_PAGE_SIZE = 10;
const EXCEPTION_KINDS = ["exception", "baseline-entry", "mute"];
const KIND_NAMES = {
  attack: "Attack",
  "false-alarm": "False alarm",
  exception: "Exception",
  "baseline-entry": "Baseline entry",
  clean: "Clean traffic",
  baseline: "Baseline",
  mute: "Mute rule",
};
const OUTCOME_BADGES = {
  pending: ["warn", "Pending"],
  rejected: ["bad", "Rejected"],
  active: ["good", "Active at this site"],
  expired: ["plain", "Expired"],
};
const REQUEST_TONES = { pending: "warn", applied: "good", refused: "bad", cancelled: "plain" };

export const renderOutcome = ({ outcome, round, recall }) => outcome === "learnt"
  ? renderBadge("good", `Learnt in round ${round}${recall == null ? "" : `, recall ${formatPercent(recall)}`}`)
  : renderBadge(...OUTCOME_BADGES[outcome]);

function renderSubject({ rule, rows, class: className, subject, incident, hosts }) {
  const source = incident ? h("a", { href: buildLink("incidents", incident) }, subject) : renderWithNames(subject, hosts);
  return [rule ? renderWithNames(rule, hosts) : `${formatCount(rows, "row")}${className ? ` of ${className}` : ""}`, renderNote(source)];
}

function renderLabelActions(label) {
  const renderButton = (text, openLabelForm) =>
    renderOperatorButton(`${text}…`, () => openLabelForm(label), { class: "small", "aria-label": `${text}: label ${label.id} on ${label.agent}` });
  return label.id != null && [EXCEPTION_KINDS.includes(label.kind) && renderButton("Expiry", openExpiryForm), renderButton("Remove", openRemovalForm)];
}

const LABEL_COLUMNS = [
  { title: "Kind", class: "primary-cell", render: ({ kind, id, agent }) => [KIND_NAMES[kind], renderNote(id == null ? `In the settings of ${agent}` : `Label ${id} on ${agent}`)] },
  { title: "Covers", class: "wrap", render: renderSubject },
  { title: "Outcome", class: "wrap", render: (label) => [renderOutcome(label), label.detail && renderNote(label.detail)] },
];
const EXCEPTION_COLUMNS = [
  ...LABEL_COLUMNS,
  { title: "Rows matched", class: "number", render: (label) => formatNumber(label.matches) },
  { title: "Expires", render: (label) => renderRelativeTime(label.expires) ?? "Never" },
];

const cancelRequest = ({ number }) => runAction(
  { key: `request ${number}`, pending: "Cancelling the request…", success: "The request was cancelled.", failure: "Could not cancel the request." },
  () => sendJson("DELETE", buildPath("label-requests", number)));

const REQUEST_COLUMNS = [
  { title: "Request", class: "wrap", render: ({ description, hosts, note }) => [renderWithNames(description, hosts), note && renderNote(note)] },
  { title: "Outcome", class: "wrap", render: ({ outcome, detail, agent }) =>
    [renderBadge(REQUEST_TONES[outcome], capitalize(outcome)), renderNote(outcome === "pending" ? `Waiting for ${agent}` : detail)] },
  { title: "Agent", render: (request) => request.agent },
  { title: "Requested", render: ({ time, user }) => [renderRelativeTime(time), renderNote(`by ${user}`)] },
  createActionsColumn((request) => request.outcome === "pending" &&
    renderOperatorButton("Cancel", () => cancelRequest(request), { class: "small", "aria-label": `Cancel request ${request.number}` })),
];

// The API returns every label at once, which can be thousands, so the list shows more of them on request.
function createLabelList(columns, noun) {
  const table = new TableView({
    columns: [...columns, createActionsColumn(renderLabelActions)],
    getKey: ({ agent, id, rule }) => `${agent} ${id ?? rule}`,
  });
  let limit = LABEL_PAGE_SIZE;
  const countLabel = h("span", { class: "muted" });
  const footer = h("div", { class: "row pager" }, countLabel, h("button", { onclick() {
    limit += LABEL_PAGE_SIZE;
    requestRefresh();
  } }, `More ${noun}`));
  return {
    element: h("div", {}, table.element, footer),
    show(labels, emptyMessage) {
      table.show(labels.slice(0, limit), emptyMessage);
      footer.hidden = labels.length <= limit;
      renderInto(countLabel, `${formatNumber(limit)} of ${formatNumber(labels.length)}`);
    },
  };
}

export function createLabelsPage() {
  const [exceptions, labels] = [createLabelList(EXCEPTION_COLUMNS, "exceptions"), createLabelList(LABEL_COLUMNS, "labels")];
  const [requests, pager] = [new TableView({ columns: REQUEST_COLUMNS, getKey: (request) => request.number }), new Pager()];
  const requestCard = renderCard({ title: "Requests", aside: renderNote("Changes wait here until their agent is online") }, requests.element, pager.element);
  let site;
  return {
    title: "Labels",
    elements: [
      renderCard({
        title: "Exceptions",
        aside: renderNote("Traffic that is allowed at this site"),
        actions: renderOperatorButton("Add an exception…", () => openExceptionForm(site), { class: "small" }),
      }, exceptions.element),
      renderCard({
        title: "Labels",
        aside: renderNote("What this site has taught the model"),
        actions: [
          renderOperatorButton("Report a missed attack…", () => openMissedAttackForm(site), { class: "small" }),
          renderOperatorButton("Mark a period as clean…", openCleanPeriodForm, { class: "small" }),
        ],
      }, labels.element),
      requestCard,
    ],
    load: () => Promise.all([getJson("labels"), getJson("label-requests", { limit: REQUEST_PAGE_SIZE, before: getCursor() })]),
    show([allLabels, { items, next }], newSite) {
      site = newSite;
      exceptions.show(allLabels.filter((label) => EXCEPTION_KINDS.includes(label.kind)), "No exceptions. Dismissing an incident makes one.");
      labels.show(allLabels.filter((label) => !EXCEPTION_KINDS.includes(label.kind)), "No labels. Confirming or correcting an incident makes one.");
      requestCard.hidden = !items.length && !getCursor();
      requests.show(items, "No requests.");
      pager.show(next);
    },
  };
}
