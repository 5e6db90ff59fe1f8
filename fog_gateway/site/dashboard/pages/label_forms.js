// The forms that add, expire and remove labels. The gateway stores each request until its agent responds.

import { buildPath, sendJson } from "../api.js";
import { getGatewayTime } from "../format.js";
import { EXPIRY_CHOICES, openForm, renderInputField, renderNoteField, renderSelectField } from "../forms.js";

const DEFAULT_PERIOD_SECONDS = 600;

// Returns [value, text] pairs.
export const listAttackClasses = (site) => site.classes.filter((name) => !site.normal.includes(name)).map((name) => [name, name]);

const buildAction = (key) => ({
  key,
  pending: "Sending the request…",
  success: "The request was saved. The Labels page shows the agent's response.",
  failure: "Could not save the request.",
});

// A datetime-local input holds the browser's local time, with no zone.
function formatLocalTime(seconds) {
  const date = new Date(seconds * 1000);
  return new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 19);
}

function renderPeriodFields(endTime = getGatewayTime()) {
  const attributes = { type: "datetime-local", step: 1, required: true, isHalf: true };
  return [
    renderInputField("From", "start", { ...attributes, value: formatLocalTime(Math.ceil(endTime) - DEFAULT_PERIOD_SECONDS) }),
    renderInputField("Until", "end", { ...attributes, value: formatLocalTime(Math.ceil(endTime)) }),
  ];
}

const renderHostFields = (sourceHint, destinationHint, source) => [
  renderInputField("Source", "source", { placeholder: sourceHint, value: source, isHalf: true }),
  renderInputField("Destination", "destination", { placeholder: destinationHint, isHalf: true }),
  renderInputField("Port", "port", { type: "number", min: 1, max: 65535, placeholder: "Any", isHalf: true }),
];

const convertSelection = ({ source, destination, port, note }) => ({ source, destination, port: Number(port) || null, note: note ?? "" });
const convertPeriod = ({ start, end }) => ({ start: new Date(start) / 1000, end: new Date(end) / 1000 });

// With `asset`, the period ends at its last packet, which may come from an old capture file.
export const openMissedAttackForm = (site, asset) => openForm({
  title: "Report a missed attack",
  description: "These packets were an attack that raised no alert. Every site learns to detect it. Give at least one of the source, the destination and the port.",
  fields: [
    renderPeriodFields(asset?.last_seen),
    renderHostFields("Address or subnet", "Address or subnet", asset?.addresses[0]),
    renderSelectField("Class", "class", [["", "Choose…"], ...listAttackClasses(site)], { required: true, isHalf: true }),
    renderNoteField(),
  ],
  submitText: "Report",
  action: buildAction("missed attack"),
  submit: (values) => sendJson("POST", "labels/missed", { class: values.class, ...convertPeriod(values), ...convertSelection(values) }),
});

export const openExceptionForm = (site) => openForm({
  title: "Add an exception",
  description: "This traffic raises no alert at this site, and other sites learn nothing from it. The source is the host that starts the connections. Give a source, a destination or both.",
  fields: [
    renderHostFields("IP or MAC address", "IP address"),
    renderSelectField("Class", "class", [["", "Any attack"], ...listAttackClasses(site)], { isHalf: true }),
    renderSelectField("Allow", "expiry", EXPIRY_CHOICES),
    renderNoteField(),
  ],
  submitText: "Add",
  action: buildAction("exception"),
  submit: (values) =>
    sendJson("POST", "labels/exceptions", { class: values.class, expires_seconds: Number(values.expiry) || null, ...convertSelection(values) }),
});

export const openCleanPeriodForm = () => openForm({
  title: "Mark a period as clean",
  description: "This period held no attack, apart from what was flagged in it. Its traffic helps the model to tell attacks from normal traffic.",
  fields: [renderPeriodFields(), renderNoteField()],
  submitText: "Mark as clean",
  action: buildAction("clean period"),
  submit: (values) => sendJson("POST", "labels/clean", { ...convertPeriod(values), note: values.note ?? "" }),
});

export const openExpiryForm = ({ agent, id, rule, subject }) => openForm({
  title: `Change the expiry of label ${id}`,
  description: rule ?? subject,
  fields: renderSelectField("Allow", "expiry", [...EXPIRY_CHOICES, [0, "No longer (expire now)"]]),
  submitText: "Save",
  action: buildAction(`label ${agent} ${id}`),
  submit: ({ expiry }) => sendJson("PUT", buildPath("labels", agent, id, "expiry"), { expires_seconds: expiry && Number(expiry) }),
});

export const openRemovalForm = ({ agent, id, kind, rule, subject }) => openForm({
  title: `Remove label ${id} from ${agent}?`,
  description: `${["attack", "false-alarm"].includes(kind) ? "Every site forgets what this label taught" : "This label stops applying at once"}: ${rule ?? subject}`,
  submitText: "Remove",
  isDestructive: true,
  action: buildAction(`label ${agent} ${id}`),
  submit: () => sendJson("DELETE", buildPath("labels", agent, id)),
});
