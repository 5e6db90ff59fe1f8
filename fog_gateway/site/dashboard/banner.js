// The banner above every page: what needs attention, the states of detection and learning, and each broken link.

import { joinNodes, renderBadge, renderWithCode } from "./components.js";
import { h, renderInto } from "./dom.js";
import { capitalize, formatCount } from "./format.js";
import { buildLink } from "./router.js";
import { isPointerOverRows, isTouchScreen } from "./table.js";

const MAX_LISTED_PROBLEMS = 2;
const HEALTH_STATES = {
  ok: ["good", "working"],
  starting: ["plain", "starting"],
  degraded: ["warn", "degraded"],
  failed: ["bad", "failed"],
  off: ["plain", "off"],
};

const banner = document.getElementById("health");

export function renderHealthState(state, label) {
  const [tone, text] = HEALTH_STATES[state] ?? ["plain", "unknown"];
  return renderBadge(tone, label ? `${label} ${text}` : capitalize(text));
}

export const renderProblem = ({ area, link, cause, remedy }) =>
  h("li", {}, h("b", {}, `${capitalize(area)}, ${link}:`), renderWithCode(` ${cause} ${remedy}`));

export function showBanner(tone, title, text, states, problems) {
  // A change of its height must not move the rows. Under a pointer it keeps its height; on a touch screen the page scrolls.
  const firstRow = isTouchScreen() ? document.querySelector("tr.clickable") : null;
  const rowTop = firstRow?.getBoundingClientRect().top;
  banner.style.height = isPointerOverRows() ? `${banner.getBoundingClientRect().height}px` : "";
  banner.className = tone;
  renderInto(banner,
    h("div", { class: "headline" }, h("strong", {}, title), " ", h("span", {}, text), " ", states && h("div", { class: "states" }, states)),
    problems?.length > 0 && h("ul", { class: "problems" }, problems));
  if (rowTop < innerHeight) scrollBy(0, firstRow.getBoundingClientRect().top - rowTop);
}

function selectHeadline({ health, counts }, hasReminders) {
  const states = [health.detection, health.learning];
  if (health.detection === "failed") return ["bad", "Detection has failed"];
  if (counts.active) return ["bad", counts.active === 1 ? "An attack is in progress" : "Attacks are in progress"];
  if (health.learning === "failed") return ["warn", "Learning has stopped"];
  if (hasReminders || states.includes("degraded")) return ["warn", "Needs attention"];
  return states.includes("starting") ? ["plain", "Starting"] : ["good", "All is well"];
}

export function showHealth(site, channels) {
  const { health, counts } = site;
  const failingCount = channels.filter((channel) => channel.error).length;
  const renderLink = (text, page, query = {}) => h("a", { href: buildLink(page, null, query) }, text);
  const reminders = [
    counts.active > 0 && renderLink(formatCount(counts.active, "active attack"), "incidents", { active: "true" }),
    counts.unjudged > 0 && renderLink(`${formatCount(counts.unjudged, "incident")} to review`, "incidents", { verdict: "none" }),
    failingCount > 0 && renderLink(formatCount(failingCount, "failing notification channel"), "notifications"),
  ].filter(Boolean);
  const unlistedCount = health.problems.length - MAX_LISTED_PROBLEMS;
  showBanner(
    ...selectHeadline(site, reminders.length > 0),
    reminders.length ? joinNodes(reminders, " · ") : !health.problems.length && health.summary,
    [renderHealthState(health.detection, "Detection"), " ", renderHealthState(health.learning, "Learning")],
    [
      ...health.problems.slice(0, MAX_LISTED_PROBLEMS).map(renderProblem),
      ...(unlistedCount > 0 ? [h("li", {}, renderLink(formatCount(unlistedCount, "more problem"), "devices"))] : []),
    ],
  );
}
