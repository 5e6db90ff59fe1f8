// Small stateless components that the pages share.

import { h } from "./dom.js";
import { capitalize } from "./format.js";

// `tone` is good, warn, bad or plain.
export const renderBadge = (tone, text) => h("span", { class: `badge ${tone}` }, text);
export const renderSeverity = (severity, suffix = "") => h("span", { class: `severity ${severity}` }, capitalize(severity), suffix);
export const renderCode = (text) => (text ? h("code", {}, text) : null);
// The gateway's sentences have commands and settings in backticks.
export const renderWithCode = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? renderCode(part) : part));
export const renderNote = (...content) => h("small", { class: "muted" }, ...content);
export const renderLine = (...content) => h("span", { class: "line" }, ...content);
export const renderEmptyState = (...content) => h("p", { class: "empty" }, ...content);
export const renderSection = (title, ...body) => h("section", {}, title && h("h3", {}, title), ...body);

export const renderOptions = (pairs) => pairs.map(([value, text]) => h("option", { value, "data-key": value }, text));

// The heading takes the focus when the page or its list changes.
export const renderCard = ({ title, aside, actions }, ...body) =>
  h("section", { class: "card" },
    h("div", { class: "head" }, h("h2", { tabindex: -1 }, title), aside, actions && h("div", { class: "row actions" }, actions)),
    ...body);

// A button that a read-only user does not see.
export const renderOperatorButton = (text, onclick, { class: className = "", ...attributes } = {}) =>
  h("button", { type: "button", class: `operator-only ${className}`, onclick, ...attributes }, text);

export const renderShortHash = (hash) =>
  hash && h("code", { title: hash }, hash.length > 16 ? `${hash.slice(0, 6)}…${hash.slice(-6)}` : hash);

const hasContent = (value) => (Array.isArray(value) ? value.length > 0 : Boolean(value) || value === 0);

// Renders [name, value] pairs as a description list, omitting pairs without a value.
export const renderFields = (pairs, className) =>
  h("dl", { class: className }, pairs.filter(([, value]) => hasContent(value)).map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]));

export const joinNodes = (nodes, separator = ", ") => nodes.flatMap((node, index) => (index ? [separator, node] : [node]));
