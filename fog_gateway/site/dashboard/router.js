// The URL holds the whole view: #PAGE[/ID][?FILTERS]. An ID opens the drawer over its page.

const DEFAULT_PAGE = "incidents";

export const requestRefresh = () => dispatchEvent(new Event("refresh"));

function decodeSegment(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

export function getRoute(hash = location.hash) {
  const [, page, id, search] = hash.match(/^#?([^/?]*)\/?([^?]*)\??(.*)$/s);
  return { page: page || DEFAULT_PAGE, id: decodeSegment(id) || null, query: new URLSearchParams(search) };
}

// A link to a detail of the current page keeps that page's filters.
export function buildLink(page, id = null, query = id != null && page === getRoute().page ? getRoute().query : {}) {
  const parameters = new URLSearchParams([...new URLSearchParams(query)].filter(([, value]) => value));
  return `#${page}${id == null ? "" : `/${encodeURIComponent(id)}`}${parameters.size ? `?${parameters}` : ""}`;
}

function changeRoute(method, state, hash) {
  history[method](state, "", hash);
  dispatchEvent(new Event("routechange"));
}

// All details that are opened over one list share one history entry, which closing the drawer removes.
export function navigate(hash) {
  const [current, target] = [getRoute(), getRoute(hash)];
  const isOverList = target.id != null && target.page === current.page;
  if (hash === location.hash || (isOverList && current.id != null)) changeRoute("replaceState", history.state, hash);
  else changeRoute("pushState", { isOverList }, hash);
}

export function closeDetail() {
  const { page, query } = getRoute();
  if (!history.state?.isOverList) return changeRoute("replaceState", null, buildLink(page, null, query));
  history.replaceState(null, ""); // so that a second call, before the traversal ends, does not go back further
  history.back();
}

// Replaces some of the filters, and returns to the first page of results.
export function setFilters(changes) {
  const { page, query } = getRoute();
  changeRoute("replaceState", null, buildLink(page, null, { ...Object.fromEntries(query), cursors: "", ...changes }));
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  navigate(link.getAttribute("href"));
});
addEventListener("hashchange", () => dispatchEvent(new Event("routechange")));
