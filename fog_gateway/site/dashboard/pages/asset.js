// The drawer of an asset: its name, its incidents and its conversations.

import { buildPath, getJson, sendJson } from "../api.js";
import { joinNodes, renderBadge, renderCode, renderFields, renderNote, renderOperatorButton, renderSection } from "../components.js";
import { h, renderInto } from "../dom.js";
import { formatDateTime, formatNumber, renderRelativeTime } from "../format.js";
import { renderHost } from "../hosts.js";
import { runAction } from "../notices.js";
import { buildLink, requestRefresh } from "../router.js";
import { renderIncidentList } from "./incident.js";
import { openMissedAttackForm } from "./label_forms.js";

const MAX_LISTED_INCIDENTS = 5;
const CONVERSATION_PAGE_SIZE = 20;
const MAX_NAME_CHARACTERS = 80;
const PEER_NAMES = { external: "outside hosts", broadcast: "broadcast" };
const STATUS_BADGES = { reported: ["warn", "New"], dismissed: ["plain", "Allowed"] };

export const getAssetTitle = (asset) => asset.display_name ?? asset.addresses[0] ?? asset.id;

function renderConversation(conversation) {
  const { peer, peer_asset: asset, peer_name: name, operation, status, incident } = conversation;
  return h("li", {},
    conversation.direction === "outbound" ? "To " : "From ",
    PEER_NAMES[peer] ?? renderHost(peer, asset ? { [peer]: { asset, name } } : {}, { isLinked: true }), " ",
    STATUS_BADGES[status] && renderBadge(...STATUS_BADGES[status]),
    renderNote(joinNodes([
      conversation.service,
      operation,
      !conversation.answered && "unanswered",
      renderRelativeTime(conversation.last_seen),
      incident && h("a", { href: buildLink("incidents", incident) }, "incident"),
    ].filter(Boolean), " · ")));
}

const renderIdentity = (asset) => renderFields([
  ["Addresses", joinNodes(asset.addresses.map(renderCode))],
  ["MAC", renderCode(asset.mac)],
  ["Vendor", asset.vendor],
  ["Announces itself as", joinNodes(asset.announced_names.map((name) => h("bdi", {}, name)))],
  ["Offers", asset.services_offered.join(", ")],
  ["Uses", asset.services_used.join(", ")],
  ["First seen", formatDateTime(asset.first_seen)],
  ["Last seen", renderRelativeTime(asset.last_seen)],
  ["Baseline", asset.learning ? "Its conversations are still being learnt." : "A new conversation raises an incident."],
]);

export function createAssetDetail(id) {
  const path = buildPath("assets", id);
  const [identity, body] = [h("div"), h("div")];
  const nameInput = h("input", { "aria-label": "Name", placeholder: "Name this device", maxlength: MAX_NAME_CHARACTERS, autocomplete: "off" });
  const nameForm = h("form", { class: "row operator-only", method: "dialog", onsubmit(event) {
    event.preventDefault();
    runAction({ key: `name ${id}`, success: "The name was saved.", failure: "Could not save the name." },
      () => sendJson("PUT", `${path}/name`, { name: nameInput.value }));
  } }, nameInput, h("button", { class: "primary" }, "Save name"));
  let offset = 0;

  const renderPageButton = (text, newOffset) => h("button", { class: "small", disabled: newOffset == null, onclick() {
    offset = newOffset;
    requestRefresh();
  } }, text);

  const renderConversations = ({ items, total, next }) => renderSection(`Conversations${total ? ` (${formatNumber(total)})` : ""}`,
    items.length ? h("ul", { class: "entries" }, items.map(renderConversation)) : h("p", { class: "muted" }, "None recorded."),
    (offset > 0 || next != null) && h("div", { class: "row pager" },
      renderPageButton("Newer", offset ? Math.max(0, offset - CONVERSATION_PAGE_SIZE) : null),
      renderPageButton("Older", next)));

  const renderIncidents = (asset, { items, next }, site) => renderSection("Incidents",
    items.length ? renderIncidentList(items) : h("p", { class: "muted" }, "None."),
    items.length > 0 && h("a", { href: buildLink("incidents", null, { asset: id }) }, next == null ? "Show in the incident list" : "Show all of its incidents"),
    renderOperatorButton("Report a missed attack…", () => openMissedAttackForm(site, asset), { class: "small", "data-key": "report" }));

  return {
    id,
    elements: [renderSection(null, nameForm, identity), body],
    load: () => Promise.all([
      getJson(path),
      getJson("incidents", { asset: id, limit: MAX_LISTED_INCIDENTS }),
      getJson(`${path}/conversations`, { offset, limit: CONVERSATION_PAGE_SIZE }),
    ]),
    getTitle: ([asset]) => getAssetTitle(asset),
    show([asset, incidents, conversations], site) {
      nameInput.defaultValue = asset.name ?? ""; // This does not replace what the user has typed.
      renderInto(identity, renderIdentity(asset));
      renderInto(body, renderIncidents(asset, incidents, site), renderConversations(conversations));
    },
  };
}
