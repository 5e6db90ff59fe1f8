// The four figures above the incident list. The first two are also filters.

import { h } from "../dom.js";
import { formatCount, formatNumber, formatPercent, renderRelativeTime } from "../format.js";
import { buildLink } from "../router.js";
import { getFilters } from "./incident_filters.js";

const renderTile = (attributes, title, value, ...detail) =>
  h("a", { class: "card", ...attributes }, h("span", { class: "muted" }, title), " ", h("b", {}, value), " ", h("small", { class: "muted" }, ...detail));

// A tile that is selected links back to the whole list.
function getFilterAttributes(name, value) {
  const isSelected = getFilters()[name] === value;
  return { href: buildLink("incidents", null, isSelected ? {} : { [name]: value }), "aria-current": isSelected && "true" };
}

function describeModel(round) {
  if (!round) return "No round recorded";
  // A held round's accuracy is the refused candidate's, not the running model's.
  const summary = round.kind === "held" ? "Weights unchanged" : `${formatPercent(round.validation_accuracy, 1)} on validation`;
  return [summary, ", ", renderRelativeTime(round.time)];
}

export function renderTiles({ counts, round, losses }, devices, latestRound) {
  const rate = devices.filter((device) => device.role === "agent").reduce((sum, device) => sum + device.rate, 0);
  const unknownCount = devices.filter((device) => device.state === "unknown").length;
  const throughput = [
    unknownCount ? `${formatNumber(unknownCount)} unknown` : `${formatCount(Math.round(rate), "row")} a second`,
    losses.length > 0 && ", with losses",
  ];
  return [
    renderTile(getFilterAttributes("active", "true"), "Active attacks", formatNumber(counts.active), counts.active ? "In progress now" : "None in progress"),
    renderTile(getFilterAttributes("verdict", "none"), "To review", formatNumber(counts.unjudged), `of ${formatCount(counts.incidents, "incident")}`),
    renderTile({ href: "#devices" }, "Devices online", `${formatNumber(counts.devices_online)} of ${formatNumber(counts.devices)}`, throughput),
    renderTile({ href: "#rounds" }, "Model", round == null ? "None" : `Round ${round}`, describeModel(latestRound)),
  ];
}
