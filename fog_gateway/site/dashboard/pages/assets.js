// The page of the site's inventory.

import { getJson } from "../api.js";
import { renderBadge, renderCard, renderCode, renderLine, renderNote, renderOptions } from "../components.js";
import { h, renderInto } from "../dom.js";
import { formatCount, formatNumber, renderRelativeTime } from "../format.js";
import { Pager, getCursor } from "../pager.js";
import { buildLink, getRoute, setFilters } from "../router.js";
import { createSearchField } from "../search.js";
import { TableView } from "../table.js";
import { createAssetDetail, getAssetTitle } from "./asset.js";

const PAGE_SIZE = 50;
const SORT_CHOICES = [["", "By address"], ["name", "By name"], ["last_seen", "By last seen"], ["first_seen", "By first seen"]];

const COLUMNS = [
  { title: "Asset", class: "primary-cell", render: (asset) => [
    h("a", { href: buildLink("assets", asset.id) }, h("bdi", {}, getAssetTitle(asset))), " ",
    asset.learning && renderBadge("plain", "Learning"),
    renderNote(asset.vendor ?? "Unknown vendor"),
  ] },
  { title: "Addresses", class: "addresses", render: ({ addresses, mac }) => [
    renderLine(renderCode(addresses[0]), addresses.length > 1 && h("span", { class: "muted" }, ` +${addresses.length - 1}`)),
    renderNote(renderCode(mac)),
  ] },
  { title: "Services", render: ({ services_offered: offered, services_used: used }) => [
    renderLine(offered.length ? `Offers ${offered.join(", ")}` : "Offers none"),
    renderNote(`Uses ${formatCount(used.length, "service")}`),
  ] },
  { title: "Last seen", class: "time", render: (asset) => renderRelativeTime(asset.last_seen) },
];

const getSort = () => SORT_CHOICES.find(([value]) => value === getRoute().query.get("sort"))?.[0] ?? "";

export function createAssetsPage() {
  const table = new TableView({ columns: COLUMNS, getKey: (asset) => asset.id, className: "fixed assets", isClickable: true });
  const [totalLabel, pager] = [h("span", { class: "muted" }), new Pager(["Previous", "Next"])];
  const search = createSearchField("search", "Search", "Name, address or vendor");
  const sortSelect = h("select", { "aria-label": "Order", onchange: () => setFilters({ sort: sortSelect.value }) }, renderOptions(SORT_CHOICES));
  const filters = h("div", { class: "row filters", role: "search" }, search.input, sortSelect);
  return {
    title: "Assets",
    elements: [renderCard({ title: "Assets", aside: [totalLabel, table.updateButton] }, filters, table.element, pager.element)],
    syncFromUrl() {
      search.syncFromUrl();
      sortSelect.value = getSort();
    },
    load: () => getJson("assets", { search: getRoute().query.get("search"), sort: getSort(), offset: getCursor(), limit: PAGE_SIZE }),
    show({ items, total, next }, site) {
      renderInto(totalLabel, total > 0 && formatNumber(total));
      table.show(items, site.counts.assets ? "No asset matches." : "No assets yet. They appear as the site's sensors see them.");
      pager.show(next);
    },
    createDetail: createAssetDetail,
    onDetailClose: (detail) => table.focusRow(detail.id),
  };
}
