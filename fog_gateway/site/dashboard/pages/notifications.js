// The page of the notification channels, which come from the gateway's settings.

import { buildPath, getJson, sendJson } from "../api.js";
import { renderBadge, renderCard, renderCode, renderNote, renderOperatorButton, renderWithCode } from "../components.js";
import { formatCount, formatDuration, formatNumber, renderRelativeTime } from "../format.js";
import { runAction } from "../notices.js";
import { TableView, createActionsColumn } from "../table.js";

const EMPTY_MESSAGE = "No channel is configured, so nothing is sent. For a webhook, e-mail, syslog or chat, add a " +
  "`[[notifications]]` entry with a `name` and a `url` to `gateway.toml`, and restart the gateway.";
const TEST_MESSAGES = { pending: "Sending the test…", sent: "The test was sent.", failed: "The test failed." };
const SEVERITY_FILTERS = { low: "Any severity", medium: "Medium and high severity", high: "High severity" };

function renderState({ error, failing_since: failingSince, sent, test }) {
  const badge = error ? renderBadge("bad", "Failing") : sent ? renderBadge("good", "Working") : renderBadge("plain", "Not used yet");
  return [badge, error && renderNote(renderWithCode(error), " It began ", renderRelativeTime(failingSince), "."), test && renderNote(TEST_MESSAGES[test])];
}

const requestTest = ({ name }) => runAction(
  { key: `test ${name}`, pending: "Requesting the test…", success: `A test of ${name} was requested.`, failure: `Could not test ${name}.` },
  () => sendJson("POST", buildPath("notifications", name, "test")));

const COLUMNS = [
  { title: "Channel", class: "primary-cell", render: ({ name, scheme }) => [name, renderNote(renderCode(scheme))] },
  { title: "State", class: "wrap", render: renderState },
  { title: "Sends", class: "wrap", render: (channel) => [
    `${SEVERITY_FILTERS[channel.min_severity]}, ${channel.classes.join(", ") || "any class"}`,
    renderNote(`Up to ${formatNumber(channel.max_messages)} of each severity in ${formatDuration(channel.period_seconds)}, then a digest`),
  ] },
  { title: "Waiting", render: ({ queued, held }) => [formatCount(queued, "message"), held > 0 && renderNote(`${formatNumber(held)} in the next digest`)] },
  { title: "Sent", render: ({ sent, last_sent: lastSent }) => [formatNumber(sent), lastSent != null && renderNote(renderRelativeTime(lastSent))] },
  createActionsColumn((channel) =>
    renderOperatorButton("Send a test", () => requestTest(channel), { class: "small", "aria-label": `Send a test to ${channel.name}` })),
];

export function createNotificationsPage() {
  const table = new TableView({ columns: COLUMNS, getKey: (channel) => channel.name });
  return {
    title: "Notifications",
    elements: [renderCard({ title: "Notifications", aside: renderNote("Channels come from the gateway's settings") }, table.element)],
    load: () => getJson("notifications"),
    show: (channels) => table.show(channels, renderWithCode(EMPTY_MESSAGE)),
  };
}
