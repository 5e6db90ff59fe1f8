// Shows an address with its asset's name. `hosts` maps an IP or MAC address to {asset, name}.
// A device may have announced the name itself, so the address is always shown too, or is in the tooltip.

import { h } from "./dom.js";
import { buildLink } from "./router.js";

const LONG_HOST_CHARACTERS = 32; // A table widens its column for a longer one.

const isAddress = (text) => /^[\da-f:.]+$/.test(text);
const findHost = (hosts, address) => (Object.hasOwn(hosts, address) ? hosts[address] : null);

function formatEndpoint(address, port) {
  if (port == null) return address;
  if (!isAddress(address)) return `${address}, port ${port}`;
  return address.includes(":") ? `[${address}]:${port}` : `${address}:${port}`;
}

// `address` may also be a description such as "254 hosts".
export function renderHost(address, hosts, { port, isLinked } = {}) {
  if (!address) return null;
  const [host, endpoint] = [findHost(hosts, address), formatEndpoint(address, port)];
  if (!isAddress(address)) return endpoint;
  const content = host?.name ? [h("bdi", {}, host.name), " ", h("code", { class: "muted" }, endpoint)] : h("code", {}, endpoint);
  const title = host?.name ? `${host.name} ${endpoint}` : endpoint;
  return isLinked && host ? h("a", { href: buildLink("assets", host.asset) }, content) : h("span", { title, class: title.length > LONG_HOST_CHARACTERS && "long-address" }, content);
}

// Returns `text` with each named address as "NAME (ADDRESS)", or with the name alone if `isBrief`.
export function renderWithNames(text, hosts, { isBrief } = {}) {
  // Matches a whole IPv4 address with its port, or a whole IPv6 or MAC address.
  const parts = text.split(/(?<![\w.:])(\d+(?:\.\d+){3}(?::\d+)?|[\da-f]*:[\da-f:]*[\da-f])(?!\w|\.\d)/);
  return parts.map((part, index) => {
    const name = index % 2 === 1 && findHost(hosts, part.includes(".") ? part.split(":")[0] : part)?.name;
    if (!name) return part;
    return isBrief ? h("bdi", { title: part }, name) : [h("bdi", {}, name), ` (${part})`];
  });
}
