// The page of the fleet's rounds, and the drawer of one round.

import { buildPath, getJson } from "../api.js";
import { renderAccuracyChart } from "../chart.js";
import { renderBadge, renderCard, renderCode, renderFields, renderNote, renderSection, renderShortHash } from "../components.js";
import { h, renderInto } from "../dom.js";
import { capitalize, formatCount, formatDateTime, formatNumber, formatPercent, renderRelativeTime } from "../format.js";
import { Pager, getCursor } from "../pager.js";
import { buildLink } from "../router.js";
import { TableView } from "../table.js";

const PAGE_SIZE = 50;
const KIND_TONES = { merged: "good", held: "warn", published: "plain" };
const KIND_DESCRIPTIONS = {
  merged: "The sites' updates made a new model.",
  held: "The model stayed as it was. The accuracy is the refused candidate's.",
  published: "The owner published this model.",
};

const renderKind = ({ kind }) => renderBadge(KIND_TONES[kind], capitalize(kind));
const formatSender = ({ site, agent }) => (agent ? `${agent} at ${site}` : site);

const COLUMNS = [
  { title: "Round", class: "primary-cell", render: ({ round }) => h("a", { href: buildLink("rounds", round) }, `Round\u00a0${round}`) },
  { title: "Result", class: "wrap", render: (round) => [
    renderKind(round), " ",
    round.exclusions.length > 0 && renderBadge("bad", `${formatCount(round.exclusions.length, "update")} excluded`),
    round.reason && renderNote(round.reason),
  ] },
  { title: "Accuracy", class: "number", render: (round) => formatPercent(round.validation_accuracy, 2) },
  { title: "Leader", render: (round) => round.leader },
  { title: "Signers", class: "number", render: (round) => round.signers.length },
  { title: "Model CID", render: (round) => renderShortHash(round.cid) },
  { title: "Gas", class: "number", render: (round) => formatNumber(round.gas) },
  { title: "Recorded", render: (round) => renderRelativeTime(round.time) },
];

function formatScore({ accuracy, agents, status }) {
  if (status === "none") return "No update";
  const score = accuracy != null && `${formatPercent(accuracy, 2)}, from ${formatCount(agents, "agent")}`;
  return status === "excluded" ? `Excluded${score ? ` (${score})` : ""}` : score;
}

const renderDetails = (round) => [
  renderSection(null,
    h("p", {}, renderKind(round), " ", KIND_DESCRIPTIONS[round.kind]),
    round.reason && h("p", {}, round.reason),
    renderFields([
      ["Validation accuracy", formatPercent(round.validation_accuracy, 2)],
      ["Leader", round.leader],
      ["Signers", round.signers.join(", ")],
      ["Recorded", formatDateTime(round.time)],
    ])),
  round.exclusions.length > 0 &&
    renderSection("Excluded updates", renderFields(round.exclusions.map((exclusion) => [formatSender(exclusion), exclusion.explanation]))),
  round.scores.length > 0 && renderSection("Scores", renderFields(round.scores.map((score) => [score.site, formatScore(score)]))),
  renderSection("On the chain", renderFields([
    ["Model CID", renderCode(round.cid)],
    ["Manifest CID", renderCode(round.manifest)],
    ["Transaction", renderCode(round.transaction)],
    ["Gas", formatNumber(round.gas)],
    ["Roster epoch", round.epoch],
  ])),
];

function createRoundDetail(id) {
  const body = h("div");
  return {
    id,
    elements: [body],
    load: () => /^\d{1,15}$/.test(id)
      ? getJson(buildPath("rounds", id))
      : Promise.reject(new Error("This link does not name a round. Choose one from the list.")),
    getTitle: ({ round }) => `Round ${round}`,
    show: (round) => renderInto(body, renderDetails(round)),
  };
}

export function createRoundsPage() {
  const [plot, pager] = [h("div"), new Pager()];
  const table = new TableView({ columns: COLUMNS, getKey: ({ round }) => round, isClickable: true });
  const accuracyCard = renderCard({ title: "Validation accuracy", aside: renderNote("Amber: a held round's refused candidate") }, plot);
  return {
    title: "Rounds",
    elements: [accuracyCard, renderCard({ title: "Rounds", aside: table.updateButton }, table.element, pager.element)],
    load: () => getJson("rounds", { limit: PAGE_SIZE, before: getCursor() }),
    show({ items, next }) {
      table.show(items, "No rounds yet. New labels at any site open one.");
      const points = table.items.map(({ round, validation_accuracy: accuracy, kind }) => ({ round, accuracy, held: kind === "held" }));
      accuracyCard.hidden = points.length < 2;
      renderInto(plot, points.length > 1 && renderAccuracyChart(points.reverse()));
      pager.show(next);
    },
    createDetail: createRoundDetail,
    onDetailClose: (detail) => table.focusRow(detail.id),
  };
}
