// An incident's verdict: its state, the outcome of its label, and the requests that change it.

import { buildPath, getJson, sendJson } from "../api.js";
import { renderBadge, renderFields, renderNote, renderOptions, renderSection } from "../components.js";
import { h, renderInto } from "../dom.js";
import { formatNumber, renderRelativeTime } from "../format.js";
import { EXPIRY_CHOICES, createNoteInput } from "../forms.js";
import { renderWithNames } from "../hosts.js";
import { runAction } from "../notices.js";
import { listAttackClasses } from "./label_forms.js";
import { renderOutcome } from "./labels.js";

export const SILENT_CLASS = "Silent";
const UNKNOWN_CLASS = "Unknown";
const VERDICT_NAMES = { confirm: "Confirmed", correct: "Corrected", dismiss: "Dismissed", "false-alarm": "False alarm", withdraw: "Withdrawing" };
const OUTCOME_MESSAGES = {
  pending: "Waiting for the agent.",
  applied: "The agent has applied the verdict.",
  refused: "The agent refused the verdict.",
  noted: "Noted. There are no rows to learn from.",
};

const savingIds = new Set();

export function renderVerdict({ id, verdict, label }) {
  if (savingIds.has(id)) return renderBadge("plain", "Saving…");
  if (!verdict) return renderBadge("warn", "To review");
  if (verdict.outcome === "refused") return renderBadge("bad", "Refused");
  if (label?.outcome === "rejected") return renderBadge("bad", "Not learnt");
  return renderBadge(["confirm", "correct"].includes(verdict.kind) ? "good" : "plain", VERDICT_NAMES[verdict.kind]);
}

function renderVerdictDetails({ verdict, label, hosts }) {
  const isSettled = label && verdict?.outcome === "applied";
  return [
    h("p", {}, verdict ? [VERDICT_NAMES[verdict.kind], verdict.class && ` to ${verdict.class}`, verdict.user && ` by ${verdict.user}`, ", ", renderRelativeTime(verdict.time), ". "] : "No verdict yet.",
      verdict && !isSettled && `${OUTCOME_MESSAGES[verdict.outcome]} ${verdict.detail}`),
    (verdict?.note || label) && renderFields([
      ["Note", verdict?.note],
      ...(label ? [
        [`Label ${label.id}`, [renderOutcome(label), label.detail && h("p", {}, label.detail)]],
        ["Exception", label.rule && renderWithNames(label.rule, hosts)],
        ["Rows matched", formatNumber(label.matches)],
        ["Expires", renderRelativeTime(label.expires)],
      ] : []),
    ]),
  ];
}

// A response can be lost after the gateway stored the verdict, so a failure is checked against the incident.
async function recheckVerdict({ id, verdict: previousVerdict }, request) {
  const { verdict } = await getJson(buildPath("incidents", id));
  if (verdict?.time === previousVerdict?.time) return null;
  return (verdict?.kind ?? "withdraw") === request.kind ? "The verdict was saved." : "The incident has a newer verdict.";
}

// `onChange` receives the incident when the request starts, and its new state when the request ends.
export function createVerdictControls(onChange) {
  let incident;

  async function submitVerdict(fields) {
    const [original, request] = [incident, { ...fields, note: noteInput.value.trim() }];
    if (savingIds.has(original.id)) return;
    savingIds.add(original.id);
    controls.hasSubmitted = true;
    showState(original);
    const outcome = await runAction({
      key: `verdict ${original.id}`,
      pending: "Saving the verdict…",
      success: "The verdict was saved.",
      failure: `Could not save the verdict on the ${original.class} incident.`,
      recheck: () => recheckVerdict(original, request),
    }, () => sendJson("POST", buildPath("incidents", original.id, "verdict"), request));
    savingIds.delete(original.id);
    if (outcome) noteInput.value = "";
    showState(outcome?.result ?? incident);
  }

  function showState(newIncident) {
    incident = newIncident;
    buttons.ariaBusy = String(savingIds.has(incident.id));
    withdrawButton.hidden = !(incident.verdict || incident.label);
    renderInto(status, renderVerdictDetails(incident));
    onChange(incident);
  }

  const status = h("div", { class: "controls" });
  const hint = renderNote("Confirm and Correct teach every site. Dismiss allows this traffic at this site only.");
  const noteInput = createNoteInput({ "aria-label": "Note", placeholder: "Add a note (optional)" });
  const classSelect = h("select", { "aria-label": "True class", required: true });
  const correctionForm = h("form", { class: "row", method: "dialog", onsubmit(event) {
    event.preventDefault();
    submitVerdict({ kind: "correct", class: classSelect.value });
  } }, h("button", {}, "Correct"), classSelect);
  const expirySelect = h("select", { "aria-label": "Expiry of the dismissal" }, renderOptions(EXPIRY_CHOICES));
  const withdrawButton = h("button", { onclick: () => submitVerdict({ kind: "withdraw" }) }, "Withdraw verdict");
  const falseAlarmPanel = h("details", {},
    h("summary", {}, "The model is wrong for everyone"),
    h("p", {}, renderNote("This teaches every site to ignore such traffic, from any host. If only this host is allowed to send it, dismiss the incident instead.")),
    h("button", { onclick: () => submitVerdict({ kind: "false-alarm" }) }, "Teach every site that this is normal"));
  const buttons = h("div", { class: "controls operator-only" },
    noteInput,
    h("div", { class: "row" },
      h("button", { class: "primary", onclick: () => submitVerdict({ kind: "confirm" }) }, "Confirm"),
      h("div", { class: "row" },
        h("button", { onclick: () => submitVerdict({ kind: "dismiss", expires_seconds: Number(expirySelect.value) || null }) }, "Dismiss"),
        expirySelect)),
    h("div", { class: "row" }, correctionForm, withdrawButton),
    hint,
    falseAlarmPanel);

  const controls = {
    element: renderSection("Verdict", status, buttons),
    hasSubmitted: false,
    show(newIncident, site) {
      const isSilent = newIncident.class === SILENT_CLASS;
      const otherClasses = listAttackClasses(site).filter(([name]) => name !== newIncident.class);
      correctionForm.hidden = expirySelect.hidden = hint.hidden = isSilent;
      falseAlarmPanel.hidden = isSilent || newIncident.class === UNKNOWN_CLASS;
      renderInto(classSelect, renderOptions([["", "It was really…"], ...otherClasses]));
      showState(newIncident);
    },
  };
  return controls;
}
