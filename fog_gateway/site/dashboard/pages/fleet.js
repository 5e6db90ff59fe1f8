// The page of every site's health, round and incident counts.

import { getJson } from "../api.js";
import { renderHealthState } from "../banner.js";
import { renderBadge, renderCard, renderNote } from "../components.js";
import { h } from "../dom.js";
import { formatNumber, renderRelativeTime } from "../format.js";
import { TableView } from "../table.js";

const CONTACT_STATES = {
  local: ["good", "This gateway"],
  reachable: ["good", "Reachable"],
  connecting: ["plain", "Connecting…"],
  unreachable: ["bad", "Unreachable"],
  outdated: ["warn", "Older release", "Upgrade it to see its state"],
  refused: ["warn", "Refused", "Run blockhfl doctor for the cause"],
};

const isCurrent = ({ contact }) => ["local", "reachable"].includes(contact);

function renderContact(site) {
  const [tone, text, hint] = CONTACT_STATES[site.contact];
  const age = !isCurrent(site) && site.received != null && ["Counts from ", renderRelativeTime(site.received)];
  return [renderBadge(tone, text), (hint || age) && renderNote(hint ?? age)];
}

function renderClassCounts(site) {
  if (!site.counts) return isCurrent(site) ? h("span", { class: "muted" }, "Not shared") : null;
  const entries = Object.entries(site.counts.by_class).sort(([nameA, a], [nameB, b]) => b - a || nameA.localeCompare(nameB));
  return entries.length ? h("div", { class: "row" }, entries.map(([name, count]) => renderBadge("plain", `${name} ${formatNumber(count)}`))) : "None";
}

const renderRound = ({ round, newestRound }) =>
  round != null && round < newestRound ? renderBadge("warn", `${round} of ${newestRound}`) : round;

// The last known health of a site that does not respond could be mistaken for its present health.
const createHealthColumn = (title, field) => ({ title, render: (site) => renderHealthState(isCurrent(site) ? site[field] : "unknown") });

const COLUMNS = [
  { title: "Site", class: "primary-cell", render: (site) => site.name },
  { title: "Gateway", render: renderContact },
  { title: "Round", class: "number", render: renderRound },
  createHealthColumn("Detection", "detection"),
  createHealthColumn("Learning", "learning"),
  { title: "Devices online", class: "number", render: ({ counts }) => counts && `${formatNumber(counts.devices_online)} of ${formatNumber(counts.devices)}` },
  { title: "Active", class: "number", render: ({ counts }) => (counts?.active ? renderBadge("bad", formatNumber(counts.active)) : counts?.active) },
  { title: "To review", class: "number", render: ({ counts }) => formatNumber(counts?.unjudged) },
  { title: "Incidents by class", class: "wrap", render: renderClassCounts },
];

export function createFleetPage() {
  const table = new TableView({ columns: COLUMNS, getKey: (site) => site.name });
  return {
    title: "Fleet",
    elements: [renderCard({ title: "Fleet", aside: renderNote("Sites share these counts, and never an address or a device's name") }, table.element)],
    load: () => getJson("fleet"),
    show(sites) {
      const newestRound = Math.max(...sites.map((site) => site.round ?? 0));
      table.show(sites.map((site) => ({ ...site, newestRound })));
    },
  };
}
