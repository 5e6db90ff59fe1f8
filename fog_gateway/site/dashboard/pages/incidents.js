// The page that lists, filters and exports incidents.

import { buildPath, downloadFile, getJson } from "../api.js";
import { renderCard, renderLine, renderNote, renderSeverity } from "../components.js";
import { h, renderInto } from "../dom.js";
import { formatNumber, renderRelativeTime } from "../format.js";
import { renderHost } from "../hosts.js";
import { runAction } from "../notices.js";
import { Pager, getCursor } from "../pager.js";
import { buildLink } from "../router.js";
import { TableView } from "../table.js";
import { createSelection } from "./bulk_verdicts.js";
import { createIncidentDetail, renderActiveBadge, renderSummary } from "./incident.js";
import { createFilterBar, getFilters } from "./incident_filters.js";
import { renderTiles } from "./tiles.js";
import { renderVerdict } from "./verdict.js";

const PAGE_SIZE = 25;

const renderEndpoint = (direction, host) => renderLine(h("span", { class: "direction" }, direction), " ", host ?? "–");

const COLUMNS = [
  { title: "Incident", class: "primary-cell", render: (incident) => [
    h("a", { href: buildLink("incidents", incident.id) }, incident.effective_class), " ",
    renderSeverity(incident.severity),
    renderNote(renderSummary(incident, { isBrief: true })),
  ] },
  { title: "Hosts", class: "hosts", render: (incident) => [
    renderEndpoint("From", renderHost(incident.source_text, incident.hosts)),
    renderEndpoint("To", renderHost(incident.destination_text, incident.hosts, { port: incident.destination_port })),
  ] },
  { title: "Sensor", class: "sensor", render: (incident) => incident.sensor ?? incident.agent },
  { title: "Verdict", class: "verdict", render: renderVerdict },
  { title: "Last seen", class: "time", render: (incident) => [renderLine(renderRelativeTime(incident.last)), incident.active && renderLine(renderActiveBadge(incident))] },
];

// A partly typed address is not an outage, so its explanation replaces the list.
function convertFilterError(error) {
  if (![404, 422].includes(error.status)) throw error;
  return { items: [], next: null, hint: error.message };
}

const renderExportButton = (format) => h("button", { class: "small", onclick: () => runAction(
  { key: "export", pending: "Exporting the incidents…", success: "The incidents were exported.", failure: "Could not export the incidents." },
  () => downloadFile("export/incidents", { ...getFilters(), format }, `incidents.${format}`),
) }, h("span", { class: "wide-only" }, "Export "), format.toUpperCase());

export function createIncidentsPage() {
  const [tiles, totalLabel, pager, filterBar] = [h("div", { id: "tiles" }), h("span", { class: "muted" }), new Pager(), createFilterBar()];
  const selection = createSelection(() => table);
  const table = new TableView({ columns: [selection.column, ...COLUMNS], getKey: (incident) => incident.id, className: "fixed incidents", isClickable: true });
  const header = { title: "Incidents", aside: [totalLabel, table.updateButton], actions: ["csv", "json"].map(renderExportButton) };

  // A row that is held in place may no longer match the filters, so it takes its state from the drawer.
  function updateRow(incident) {
    table.items = table.items.map((item) => (item.id === incident.id ? incident : item));
    if (table.items.length) table.render();
  }

  return {
    title: "Incidents",
    elements: [tiles, renderCard(header, filterBar.element, table.element, pager.element, selection.bar)],
    syncFromUrl: filterBar.syncFromUrl,
    load: (filters = getFilters()) => Promise.all([
      getJson("incidents", { ...filters, limit: PAGE_SIZE, before: getCursor() }).catch(convertFilterError),
      getJson("incident-filters"),
      filters.asset && getJson(buildPath("assets", filters.asset)).catch(() => null),
      getJson("devices"),
      getJson("rounds", { limit: 1 }),
    ]),
    show([{ items, next, total, hint }, choices, asset, devices, rounds], site) {
      const emptyMessage = site.counts.incidents ? "No incident matches." : "No incidents. They appear here as agents raise them.";
      renderInto(tiles, renderTiles(site, devices, rounds.items[0]));
      renderInto(totalLabel, total > 0 && formatNumber(total));
      filterBar.show(choices, asset);
      table.show(items, hint ?? emptyMessage);
      selection.show(site);
      pager.show(next);
    },
    createDetail: (id) => createIncidentDetail(id, updateRow),
    onDetailClose(detail) {
      table.focusRow(detail.id, detail.hasVerdict() ? 1 : 0);
      if (detail.hasVerdict()) table.release();
    },
  };
}
