// Selects incidents in the list, and gives them one verdict.

import { sendJson } from "../api.js";
import { renderOperatorButton } from "../components.js";
import { h, renderInto } from "../dom.js";
import { formatCount, formatNumber } from "../format.js";
import { EXPIRY_CHOICES, openForm, renderNoteField, renderSelectField } from "../forms.js";
import { listAttackClasses } from "./label_forms.js";

const VERDICT_FORMS = {
  confirm: ["Confirm", "They were attacks, of the classes shown. This teaches every site."],
  dismiss: ["Dismiss", "Their traffic is allowed at this site. Each one becomes an exception."],
  correct: ["Correct", "They were attacks of another class. This teaches every site."],
  withdraw: ["Withdraw", "This removes their verdicts and labels, so that they are reviewed again."],
};

function describeResult({ updated, missing }) {
  const missingText = missing.length ? ` ${formatCount(missing.length, "incident")} had passed retention.` : "";
  return `The verdict was saved for ${formatCount(updated.length, "incident")}.${missingText}`;
}

// Only rows that are shown can be selected, so a verdict never reaches an incident that the operator cannot see.
export function createSelection(getTable) {
  let selectedIds = new Set();
  let site;
  const countLabel = h("b");
  const getShownIds = () => getTable().items.map((incident) => incident.id);

  function setSelection(ids) {
    selectedIds = new Set(getShownIds().filter((id) => ids.includes(id)));
    bar.hidden = selectedIds.size === 0;
    renderInto(countLabel, `${formatNumber(selectedIds.size)} selected`);
    getTable().render();
  }

  function clearSelection() {
    const [firstId] = selectedIds;
    setSelection([]);
    getTable().focusRow(firstId);
  }

  function openVerdictForm(kind) {
    const [[verb, description], incidents] = [VERDICT_FORMS[kind], [...selectedIds]];
    openForm({
      title: `${verb} ${formatCount(incidents.length, "incident")}`,
      description,
      fields: [
        kind === "correct" && renderSelectField("True class", "class", [["", "Choose…"], ...listAttackClasses(site)], { required: true }),
        kind === "dismiss" && renderSelectField("Allow", "expiry", EXPIRY_CHOICES),
        renderNoteField(),
      ],
      submitText: verb,
      action: { key: "bulk verdict", pending: "Saving the verdicts…", success: describeResult, failure: "Could not save the verdicts." },
      submit: (values) =>
        sendJson("POST", "verdicts", { incidents, kind, class: values.class, expires_seconds: Number(values.expiry) || null, note: values.note ?? "" }),
      onSaved() {
        clearSelection();
        getTable().release();
      },
    });
  }

  const bar = h("div", { class: "card row selection operator-only", role: "group", "aria-label": "Selected incidents", hidden: true },
    h("div", { class: "row" },
      Object.entries(VERDICT_FORMS).map(([kind, [verb]]) => renderOperatorButton(`${verb}…`, () => openVerdictForm(kind), { class: "small" }))),
    countLabel,
    h("button", { class: "small", onclick: () => setSelection(getShownIds()) }, "Select all"),
    h("button", { class: "small quiet", onclick: clearSelection }, "Clear"));

  const renderCheckbox = (label, ids) => h("input", {
    type: "checkbox",
    "aria-label": label,
    checked: ids.every((id) => selectedIds.has(id)),
    onchange: ({ target }) => setSelection(target.checked ? [...selectedIds, ...ids] : [...selectedIds].filter((id) => !ids.includes(id))),
  });

  return {
    bar,
    column: {
      title: "Select",
      class: "select operator-only",
      header: () => [h("span", { class: "visually-hidden" }, "Select"), renderCheckbox("Select all incidents on this page", getShownIds())],
      render: (incident) => h("label", {}, renderCheckbox(`Select ${incident.class} incident ${incident.number}`, [incident.id])),
    },
    show(newSite) {
      site = newSite;
      if (selectedIds.size) setSelection([...selectedIds]);
    },
  };
}
