import { h } from "./dom.js";

const UNITS = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]];
const MAX_RELATIVE_AGE_SECONDS = 30 * 86400; // An earlier time is shown as its date.
const integerFormat = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const decimalFormat = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const dateTimeFormat = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "long" });
const dateFormat = new Intl.DateTimeFormat([], { dateStyle: "medium" });
let clockSkew = 0;

// Ages are computed with the gateway's clock, which produced the timestamps, not with the browser's.
export const setGatewayTime = (seconds) => (clockSkew = seconds - Date.now() / 1000);
export const getGatewayTime = () => Date.now() / 1000 + clockSkew;

export const formatNumber = (value) => (value == null ? null : (value < 10 ? decimalFormat : integerFormat).format(value));
export const formatPercent = (value, digits = 0) => (value == null ? null : `${(100 * value).toFixed(digits)}%`);
export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
export const formatDateTime = (seconds) => dateTimeFormat.format(seconds * 1000);
export const formatBytes = (count) => (count < 1000 ? `${count} bytes` : `${formatNumber(count / 1000)} kB`);
export const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function formatDuration(seconds) {
  const [unit, unitSeconds] = UNITS.find(([, unitSeconds]) => seconds >= unitSeconds) ?? UNITS.at(-1);
  return `${Math.floor(seconds / unitSeconds)} ${unit}`;
}

export function renderRelativeTime(seconds) {
  if (seconds == null) return null;
  const age = getGatewayTime() - seconds;
  // A sensor's clock may run ahead.
  const text = age < -60 ? `in ${formatDuration(-age)}` : age < 5 ? "just now" : `${formatDuration(age)} ago`;
  return h("time", { title: formatDateTime(seconds) }, age > MAX_RELATIVE_AGE_SECONDS ? dateFormat.format(seconds * 1000) : text);
}
