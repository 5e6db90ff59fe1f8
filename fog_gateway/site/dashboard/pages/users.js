// The page of the users' tokens and the audit log, which only an operator may read.

import { buildPath, getJson, sendJson } from "../api.js";
import { renderBadge, renderCard, renderCode, renderNote, renderOperatorButton } from "../components.js";
import { h } from "../dom.js";
import { capitalize, renderRelativeTime } from "../format.js";
import { openDialog, openForm, renderInputField, renderSelectField } from "../forms.js";
import { Pager, getCursor } from "../pager.js";
import { TableView, createActionsColumn } from "../table.js";

const AUDIT_PAGE_SIZE = 25;

function showToken({ name, token }) {
  const attributes = { readonly: true, onfocus: ({ target }) => target.select() };
  openDialog(`The token of ${name}`, [
    h("p", { class: "muted" }, "Copy it now. The gateway stores only its hash, so it cannot be shown again."),
    renderInputField("Token", "token", { ...attributes, value: token }),
    renderInputField("Sign-in link", "link", { ...attributes, value: `${location.origin}${location.pathname}#token=${token}` }),
    h("div", { class: "row" }, h("button", { class: "primary" }, "Done")),
  ]);
}

const openUserForm = () => openForm({
  title: "Add a user",
  fields: [
    renderInputField("Name", "name", { required: true, autocapitalize: "none" }),
    renderSelectField("Role", "role", [["read-only", "Read-only: can change nothing"], ["operator", "Operator: can change everything"]]),
  ],
  submitText: "Add",
  action: { key: "new user", success: ({ name }) => `${name} was added.`, failure: "Could not add the user." },
  submit: (values) => sendJson("POST", "users", values),
  onSaved: showToken,
});

const openRevocationForm = ({ name }) => openForm({
  title: `Revoke ${name}?`,
  description: "The token stops working at once. The audit log keeps what this user changed.",
  submitText: "Revoke",
  isDestructive: true,
  action: { key: `user ${name}`, success: `${name} was revoked.`, failure: `Could not revoke ${name}.` },
  submit: () => sendJson("DELETE", buildPath("users", name)),
});

const USER_COLUMNS = [
  { title: "User", class: "primary-cell", render: (user) => user.name },
  { title: "Role", render: ({ role }) => renderBadge("plain", capitalize(role)) },
  { title: "Added", render: (user) => [renderRelativeTime(user.created), renderNote(`by ${user.created_by}`)] },
  createActionsColumn((user) => renderOperatorButton("Revoke…", () => openRevocationForm(user), { class: "small", "aria-label": `Revoke ${user.name}` })),
];

const AUDIT_COLUMNS = [
  { title: "When", render: (entry) => renderRelativeTime(entry.time) },
  { title: "User", render: (entry) => entry.user },
  { title: "Action", class: "wrap", render: (entry) => [renderCode(entry.action), " ", entry.target] },
  { title: "Detail", class: "wrap", render: (entry) => entry.detail || null },
];

export function createUsersPage() {
  const users = new TableView({ columns: USER_COLUMNS, getKey: (user) => user.name });
  const [auditLog, pager] = [new TableView({ columns: AUDIT_COLUMNS, getKey: (entry) => entry.number }), new Pager()];
  return {
    title: "Users",
    elements: [
      renderCard({ title: "Users", actions: renderOperatorButton("Add a user…", openUserForm, { class: "small" }) }, users.element),
      renderCard({ title: "Audit log", aside: renderNote("Who changed what") }, auditLog.element, pager.element),
    ],
    load: () => Promise.all([getJson("users"), getJson("audit", { limit: AUDIT_PAGE_SIZE, before: getCursor() })]),
    show([allUsers, { items, next }]) {
      users.show(allUsers, "No named users yet. The token in the gateway's token file is always an operator's.");
      auditLog.show(items, "Nothing has been changed yet.");
      pager.show(next);
    },
  };
}
