// The page of the site's agents and sensors, with every health problem and loss counter.

import { getJson } from "../api.js";
import { renderProblem } from "../banner.js";
import { renderBadge, renderCard, renderNote } from "../components.js";
import { h, renderInto } from "../dom.js";
import { capitalize, formatDuration, formatNumber, renderRelativeTime } from "../format.js";
import { TableView } from "../table.js";

const STATE_TONES = { online: "good", unknown: "plain", offline: "bad", silent: "bad" };
const LOSS_COUNTERS = [
  ["rows_dropped", "Rows dropped", "A buffer was full, or the device stopped while it held them"],
  ["rows_lost", "Rows lost", "They never reached the agent"],
  ["rows_unconfirmed", "Rows unconfirmed", "The sensor stopped before an agent acknowledged them"],
  ["rows_unchecked", "Rows unchecked", "The model scored them, but the overloaded conversation baseline skipped them"],
  ["packets_missed", "Packets missed", "The sensor could not keep up with the interface"],
  ["alerts_dropped", "Alerts dropped", "The agent's outbox was full or damaged, or the gateway's disk was full for too long"],
  ["interruptions", "Interruptions", "The sensor crashed or lost power"],
];

function renderModel({ round, headRound, model_age_seconds: ageSeconds }) {
  if (round == null) return null;
  return [
    round < headRound ? renderBadge("warn", `Round ${round} of ${headRound}`) : `Round ${round}`,
    ageSeconds != null && renderNote(`${formatDuration(ageSeconds)} old`),
  ];
}

const renderVersionProblem = (device) => device.outdated_sensors.length
  ? renderBadge("warn", `Outdated sensors: ${device.outdated_sensors.join(", ")}`)
  : renderBadge("bad", `Protocol ${device.protocol ?? "unknown"}`);

const renderState = (device) => [
  device.stopped ? renderBadge("plain", "Stopped") : renderBadge(STATE_TONES[device.state], capitalize(device.state)),
  device.problem && [" ", renderVersionProblem(device)],
  device.state === "unknown" && renderNote("Not heard since the gateway lost its broker"),
];

const renderCanary = ({ canary, last_canary: time }) =>
  canary && [renderBadge(canary === "detected" ? "good" : "warn", capitalize(canary)), time != null && renderNote(renderRelativeTime(time))];

const renderErrorCount = (count) => (count ? renderBadge("warn", formatNumber(count)) : "0");
const getDeviceKey = ({ role, name }) => `${role} ${name}`;
const NAME_COLUMN = { title: "Device", class: "primary-cell", render: (device) => [device.name, renderNote(capitalize(device.role))] };

const DEVICE_COLUMNS = [
  NAME_COLUMN,
  { title: "State", class: "wrap", render: renderState },
  { title: "Test attack", render: renderCanary },
  { title: "Model", render: renderModel },
  { title: "Rows a second", class: "number", render: (device) => (device.state === "online" ? formatNumber(device.rate) : null) },
  { title: "Rows", class: "number", render: (device) => formatNumber(device.rows) },
  { title: "Dropped", class: "number", render: (device) => renderErrorCount(device.dropped) },
  { title: "Malformed", class: "number", render: (device) => renderErrorCount(device.malformed) },
  { title: "Last contact", render: (device) => renderRelativeTime(device.last_contact) ?? "Never" },
];

const LOSS_COLUMNS = [
  NAME_COLUMN,
  { title: "Lost", class: "wrap", render: (losses) => LOSS_COUNTERS.filter(([field]) => losses[field]).map(([field, title, meaning]) =>
    h("div", {}, `${title}: `, h("b", {}, formatNumber(losses[field])), renderNote(meaning))) },
  { title: "Latest loss", render: (losses) => renderRelativeTime(losses.time) },
];

export function createDevicesPage() {
  const problems = h("ul", { class: "problems" });
  const problemCard = renderCard({ title: "Problems" }, problems);
  const [devices, losses] = [DEVICE_COLUMNS, LOSS_COLUMNS].map((columns) => new TableView({ columns, getKey: getDeviceKey }));
  return {
    title: "Devices",
    elements: [
      renderCard({ title: "Devices", aside: renderNote("Block-HFL's agents and sensors. Counts run from each one's start") }, devices.element),
      problemCard,
      renderCard({ title: "Losses", aside: renderNote("Totals, across restarts") }, losses.element),
    ],
    load: () => getJson("devices"),
    show(items, site) {
      const sortedDevices = items.toSorted((a, b) => (a.state === "online") - (b.state === "online"));
      devices.show(sortedDevices.map((device) => ({ ...device, headRound: site.round })), "No devices yet. Agents and sensors appear once they reach this site's broker.");
      problemCard.hidden = !site.health.problems.length;
      renderInto(problems, site.health.problems.map(renderProblem));
      losses.show(site.losses, "No packet, row or alert has been lost.");
    },
  };
}
