// The entry point: sign-in, the choice of page, and the periodic refresh.

import { UnauthorizedError, UnreachableError, getIdentity, getJson, tokenStore } from "./api.js";
import { showBanner, showHealth } from "./banner.js";
import { renderEmptyState } from "./components.js";
import { h, renderInto } from "./dom.js";
import { Drawer } from "./drawer.js";
import { formatDateTime, setGatewayTime } from "./format.js";
import { recheckFailures, removeNotice, showNotice } from "./notices.js";
import { createAssetsPage } from "./pages/assets.js";
import { createDevicesPage } from "./pages/devices.js";
import { createFleetPage } from "./pages/fleet.js";
import { createIncidentsPage } from "./pages/incidents.js";
import { createLabelsPage } from "./pages/labels.js";
import { createNotificationsPage } from "./pages/notifications.js";
import { createRoundsPage } from "./pages/rounds.js";
import { createUsersPage } from "./pages/users.js";
import { getRoute } from "./router.js";

const REFRESH_INTERVAL_MS = 1500;
const HIDDEN_REFRESH_INTERVAL_MS = 15_000; // enough for the count in the tab's title
const TOKEN_PREFIX = "#token=";

// A page is {title, elements, load, show}, and may have {syncFromUrl, createDetail, onDetailClose}.
const PAGE_FACTORIES = new Map([
  ["incidents", createIncidentsPage],
  ["assets", createAssetsPage],
  ["labels", createLabelsPage],
  ["devices", createDevicesPage],
  ["rounds", createRoundsPage],
  ["fleet", createFleetPage],
  ["notifications", createNotificationsPage],
  ["users", createUsersPage],
]);

const [app, signIn, pageElement, pageMessage] = ["app", "sign-in", "page", "page-message"].map((id) => document.getElementById(id));
const form = signIn.querySelector("form");
const drawer = new Drawer();
let page, pageName, user, timer, lastResponseTime;
let lastHash = "";
let latestRequestId = 0; // responses to earlier requests are discarded

const createMissingPage = () => ({ title: "No such page", elements: [], load: () => Promise.reject(new Error("There is no such page.")) });

async function refreshView() {
  clearTimeout(timer);
  if (!page) return;
  const requestId = ++latestRequestId;
  const [overview, content, detail] = await Promise.allSettled([
    Promise.all([getJson("site"), getJson("notifications"), user ?? getIdentity()]),
    page.load(),
    drawer.detail?.load(),
  ]);
  if (requestId !== latestRequestId) return;
  if (overview.reason instanceof UnauthorizedError) return showSignIn(overview.reason.message);
  timer = setTimeout(refreshView, document.hidden ? HIDDEN_REFRESH_INTERVAL_MS : REFRESH_INTERVAL_MS);
  signIn.hidden = true;
  app.hidden = false;
  app.classList.toggle("stale", Boolean(overview.reason ?? content.reason));
  if (detail.reason) drawer.showError(detail.reason);
  if (overview.reason) return showOutage(overview.reason);

  const [site] = overview.value;
  showOverview(...overview.value);
  pageMessage.hidden = !content.reason;
  if (content.reason) {
    renderInto(pageMessage, renderEmptyState(content.reason.message));
  } else {
    pageElement.hidden = false;
    page.show(content.value, site);
  }
  if (detail.value) drawer.show(detail.value, site);
  recheckFailures();
}

function showOverview(site, channels, identity) {
  user = identity;
  lastResponseTime = Date.now() / 1000;
  setGatewayTime(site.time);
  document.body.classList.toggle("operator", user.role === "operator");
  document.title = `${site.counts.unjudged ? `(${site.counts.unjudged}) ` : ""}${page.title} · ${site.name} · Block-HFL`;
  renderInto(document.getElementById("site"), site.name);
  renderInto(document.getElementById("user"), user.role === "operator" ? user.name : `${user.name} (read-only)`);
  showHealth(site, channels);
}

function showOutage(error) {
  const isUnreachable = error instanceof UnreachableError;
  const title = isUnreachable ? "The gateway is unreachable" : "The gateway reports an error";
  const age = lastResponseTime && `What you see is from ${formatDateTime(lastResponseTime)}.`;
  document.title = `${title} · Block-HFL`;
  showBanner("bad", title, [!isUnreachable && error.message, age, "Trying again."].filter(Boolean).join(" "));
}

function showSignIn(reason) {
  tokenStore.clear();
  page = pageName = user = undefined;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  drawer.setDetail(null);
  app.hidden = true;
  signIn.hidden = false;
  form.querySelector(".error").textContent = reason;
  form.token.focus();
}

// A link's token replaces the token of a working session only if the gateway accepts it.
async function useToken(token) {
  try {
    user = tokenStore.get() ? await getIdentity(token) : undefined;
    tokenStore.set(token);
    removeNotice("token");
  } catch (error) {
    const cause = error instanceof UnauthorizedError ? "The link's token is no longer valid." : error.message;
    showNotice("token", "warn", `${cause} You are still signed in as before.`);
  }
  handleRoute();
}

function handleRoute() {
  if (location.hash.startsWith(TOKEN_PREFIX)) {
    const token = location.hash.slice(TOKEN_PREFIX.length);
    history.replaceState(null, "", location.pathname + lastHash);
    return useToken(token);
  }
  lastHash = location.hash;
  if (!tokenStore.get()) return showSignIn("");
  const route = getRoute();
  const closedDetail = route.page === pageName && route.id == null && drawer.detail;
  if (route.page !== pageName) openPage(route.page);
  page.syncFromUrl?.();
  if (route.id !== (drawer.detail?.id ?? null)) drawer.setDetail((route.id && page.createDetail?.(route.id)) || null);
  if (closedDetail) page.onDetailClose(closedDetail);
  refreshView();
}

function openPage(name) {
  pageName = name;
  page = (PAGE_FACTORIES.get(name) ?? createMissingPage)();
  drawer.setDetail(null);
  pageElement.hidden = pageMessage.hidden = true; // until its first data arrives
  pageElement.replaceChildren(h("h1", { class: "visually-hidden" }, page.title), ...page.elements);
  for (const link of app.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const token = form.token.value.trim();
  form.reset();
  useToken(token);
});
document.getElementById("sign-out").addEventListener("click", () => {
  tokenStore.clear();
  location.reload();
});
document.getElementById("skip").addEventListener("click", () =>
  (pageElement.querySelector("tr.clickable a") ?? pageElement.querySelector(".card:not([hidden]) h2"))?.focus());
document.addEventListener("visibilitychange", refreshView);
addEventListener("refresh", refreshView);
addEventListener("routechange", handleRoute);
handleRoute();
