// The drawer of an incident: what happened, the verdict, the evidence and what to check next.

import { buildPath, downloadFile, getJson } from "../api.js";
import { renderActivityChart } from "../chart.js";
import { joinNodes, renderBadge, renderCode, renderFields, renderNote, renderOperatorButton, renderSection, renderSeverity, renderWithCode } from "../components.js";
import { h, renderInto } from "../dom.js";
import { capitalize, formatBytes, formatCount, formatDateTime, formatNumber, formatPercent, renderRelativeTime } from "../format.js";
import { renderHost, renderWithNames } from "../hosts.js";
import { runAction } from "../notices.js";
import { buildLink, requestRefresh } from "../router.js";
import { SILENT_CLASS, createVerdictControls, renderVerdict } from "./verdict.js";

const MAX_LISTED_RANGES = 8;

export function renderSummary(incident, options) {
  const device = incident.sensor ?? incident.agent;
  const fallback = incident.class === SILENT_CLASS ? `${device} stopped reporting.` : `${device} saw ${incident.class} traffic.`;
  return renderWithNames(incident.summary ?? fallback, incident.hosts, options);
}

export const renderActiveBadge = (incident) => incident.active && renderBadge("bad", "Active");

export const renderIncidentList = (incidents) => h("ul", { class: "entries" }, incidents.map((incident) =>
  h("li", { "data-key": incident.id },
    h("div", { class: "row" },
      h("a", { href: buildLink("incidents", incident.id) }, incident.effective_class),
      renderActiveBadge(incident),
      renderVerdict(incident),
      h("span", { class: "muted" }, renderRelativeTime(incident.last))),
    renderNote(renderSummary(incident, { isBrief: true })))));

// Its packets carry the addresses of innocent hosts.
const isSpoofing = ({ impersonated, techniques }) => impersonated.length > 0 || techniques.includes("T1557");

function renderOverview(incident) {
  const renderLinkedHost = (address, port) => renderHost(address, incident.hosts, { port, isLinked: true });
  const hasOwnIp = incident.source && incident.source !== incident.source_text;
  return [
    h("div", { class: "row" }, renderActiveBadge(incident) || (incident.state === "end" && renderBadge("plain", "Ended")), renderVerdict(incident), renderSeverity(incident.severity, " severity")),
    h("p", { class: "sentence" }, renderSummary(incident)),
    renderFields([
      [isSpoofing(incident) ? "Attacker" : "Source", joinNodes([renderLinkedHost(incident.source_text), hasOwnIp && renderLinkedHost(incident.source)].filter(Boolean))],
      ["Posing as", joinNodes(incident.impersonated.map((address) => renderLinkedHost(address)))],
      ["Destination", renderLinkedHost(incident.destination_text, incident.destination_port)],
      ["Seen by", incident.sensor ?? incident.agent],
    ]),
  ];
}

function renderCapture(incident, capture) {
  if (!capture.packets) return renderNote(capture.detail);
  const download = () => runAction(
    { key: `capture ${incident.id}`, pending: "Downloading the packets…", success: "The packets were downloaded.", failure: "Could not download the packets." },
    () => downloadFile(buildPath("incidents", incident.id, "capture.pcap"), {}, `incident-${incident.id}.pcap`));
  return [
    renderOperatorButton(`Download ${formatCount(capture.packets, "packet")} (${formatBytes(capture.bytes)})`, download),
    capture.truncated && renderNote("The capture reached its size limit, so it has only a part of the incident's packets."),
  ];
}

function renderRanges(ranges) {
  const unlistedCount = ranges.length - MAX_LISTED_RANGES;
  return [...joinNodes(ranges.slice(0, MAX_LISTED_RANGES).map(renderCode)), ...(unlistedCount > 0 ? [` and ${formatNumber(unlistedCount)} more`] : [])];
}

function renderEvidence(incident, { techniques }, capture) {
  const renderTechnique = ({ id, name, tactic, url }) =>
    [h("a", { href: url, target: "_blank", rel: "noreferrer" }, `${id} ${name}`), ` (${tactic})`];
  // Only a conversation is the agent's own sentence. Other values are shown exactly as the packets had them.
  const renderValue = ({ kind, value }) => (kind === "conversation" ? renderWithNames(value, incident.hosts) : renderCode(value));
  return renderSection("Evidence",
    renderFields([
      ...incident.evidence.map((item) => [capitalize(item.kind), renderValue(item)]),
      [isSpoofing(incident) ? "Forged or relayed" : "All sources", incident.source_count > 1 && renderRanges(incident.source_ranges)],
      ["All destinations", incident.destination_count > 1 && renderRanges(incident.destination_ranges)],
      ["Protocol", incident.protocol],
      ["Flagged rows", incident.count > 0 && formatNumber(incident.count)],
      ["Confidence", formatPercent(incident.confidence, 1)],
      ["ATT&CK technique", joinNodes(techniques.map(renderTechnique))],
    ]),
    capture && renderCapture(incident, capture));
}

const renderExplanation = (incident, explanation, capture) => [
  explanation.next_steps.length > 0 && renderSection("What to check next",
    h("ol", { class: "steps" }, explanation.next_steps.map((step) => h("li", {}, renderWithCode(step))))),
  incident.class !== SILENT_CLASS && renderEvidence(incident, explanation, capture),
  renderSection("Timeline",
    incident.activity?.counts.length > 1 && renderActivityChart(incident.activity),
    h("ol", { class: "timeline" }, explanation.timeline.map(({ time, text }) => h("li", {}, text, renderNote(formatDateTime(time)))))),
  explanation.related.length > 0 && renderSection("Related incidents", renderIncidentList(explanation.related)),
];

// Values are float32, which has 7 significant digits.
const formatFeature = (value) => (value == null ? "–" : String(Number.isInteger(value) ? value : Number(value.toPrecision(7))));

function renderTechnicalDetails(incident, provenance) {
  const renderTable = (title, values, renderName, formatValue) => Object.keys(values).length > 0 &&
    [h("h3", {}, title), renderFields(Object.entries(values).map(([name, value]) => [renderName(name), formatValue(value)]), "counts")];
  const renderAddress = (address) => renderHost(address, incident.hosts);
  return [
    renderFields([
      ["Source MAC", renderAddress(incident.source_mac)],
      ["Source port", incident.source_port],
      ["Agent", incident.agent],
      ["Model round", incident.round],
      ["Provenance", provenance],
      ["Model CID", renderCode(incident.cid)],
      ["Incident", renderCode(incident.id)],
    ]),
    renderTable("Features that weighed most", incident.features, renderCode, formatFeature),
    renderTable("Rows by source", incident.sources, renderAddress, formatNumber),
    renderTable("Rows by destination", incident.destinations, renderAddress, formatNumber),
  ];
}

// `onChange` receives each new state of the incident.
export function createIncidentDetail(id, onChange) {
  const path = buildPath("incidents", id);
  const [overview, body, technicalDetails] = [renderSection(), h("div"), h("div")];
  const disclosure = h("details", { ontoggle: requestRefresh }, h("summary", {}, "Technical details"), technicalDetails);
  const controls = createVerdictControls((incident) => {
    renderInto(overview, renderOverview(incident));
    onChange(incident);
  });
  let provenance, tracedRound;

  // The search may load many models, so it starts only on request, and the drawer does not wait for it.
  function loadProvenance({ round, inputs }) {
    if (!disclosure.open || round === tracedRound || !Object.keys(inputs).length) return;
    tracedRound = round;
    getJson(`${path}/provenance`).then(
      (result) => {
        provenance = result.detail;
        if (result.round == null) tracedRound = undefined; // The gateway may not have recorded the round yet.
        else requestRefresh();
      },
      () => (tracedRound = undefined),
    );
  }

  return {
    id,
    elements: [overview, controls.element, body, renderSection(null, disclosure)],
    hasVerdict: () => controls.hasSubmitted,
    // A failure of the packet store must not hide the incident.
    load: () => Promise.all([getJson(path), getJson(`${path}/explanation`), getJson(`${path}/capture`).catch(() => null)]),
    getTitle: ([incident]) => (incident.class === SILENT_CLASS ? `${incident.sensor ?? incident.agent} went silent` : incident.effective_class),
    show([incident, explanation, capture], site) {
      loadProvenance(incident);
      controls.show(incident, site);
      renderInto(body, renderExplanation(incident, explanation, capture));
      renderInto(technicalDetails, renderTechnicalDetails(incident, provenance));
    },
  };
}
