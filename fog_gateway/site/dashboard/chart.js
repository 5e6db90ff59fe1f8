import { renderNote } from "./components.js";
import { h, createSvg } from "./dom.js";
import { formatCount, formatDateTime, formatDuration, formatPercent } from "./format.js";

const TICK_STEPS = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.25];
const MAX_TICK_INTERVALS = 4;
const MAX_ROUND_LABELS = 6;
const MIN_BAR_SLOTS = 24; // so that a short incident has narrow bars

// `points` are {round, accuracy, held}, oldest first. Coordinates are percentages, so the text does not scale.
export function renderAccuracyChart(points) {
  const values = points.map((point) => point.accuracy);
  const getTickRange = (step) => [Math.floor(Math.min(...values) / step), Math.ceil(Math.max(...values) / step)];
  const step = TICK_STEPS.find((step) => getTickRange(step)[1] - getTickRange(step)[0] <= MAX_TICK_INTERVALS);
  const maxTick = Math.max(getTickRange(step)[1], 1);
  const minTick = Math.min(getTickRange(step)[0], maxTick - 1);
  const [first, last] = [points[0], points.at(-1)];
  const getX = (point) => `${first === last ? 50 : (100 * (point.round - first.round)) / (last.round - first.round)}%`;
  const getY = (accuracy) => `${(100 * (maxTick - accuracy / step)) / (maxTick - minTick)}%`;
  const ticks = Array.from({ length: maxTick - minTick + 1 }, (_, index) => (minTick + index) * step);
  const stride = Math.ceil(points.length / MAX_ROUND_LABELS);
  // A held round's candidate was never installed, so the line skips it.
  const installedPoints = points.filter((point) => !point.held);
  const describePoint = (point) => `${formatPercent(point.accuracy, 2)} in round ${point.round}`;

  return h("div", { class: "plot" }, createSvg("svg",
    { class: "chart", role: "img", "aria-label": `Validation accuracy, from ${describePoint(first)} to ${describePoint(last)}` },
    ticks.flatMap((tick) => [
      createSvg("line", { class: "grid", x1: 0, x2: "100%", y1: getY(tick), y2: getY(tick) }),
      createSvg("text", { x: -10, y: getY(tick), dy: 4, "text-anchor": "end" }, formatPercent(tick, step < 0.01 ? 1 : 0)),
    ]),
    points.filter((_, index) => (points.length - 1 - index) % stride === 0).map((point) =>
      createSvg("text", { x: getX(point), y: "100%", dy: 22, "text-anchor": "middle" }, point.round)),
    installedPoints.slice(1).map((point, index) =>
      createSvg("line", { class: "trace", x1: getX(installedPoints[index]), y1: getY(installedPoints[index].accuracy), x2: getX(point), y2: getY(point.accuracy) })),
    points.map((point) =>
      createSvg("circle", { class: point.held ? "held" : null, cx: getX(point), cy: getY(point.accuracy), r: 3.5 }, createSvg("title", {}, describePoint(point)))),
  ));
}

// Draws an incident's flagged rows in each interval.
export function renderActivityChart({ start, interval_seconds: intervalSeconds, counts }) {
  const [maxCount, slotPercent] = [Math.max(1, ...counts), 100 / Math.max(MIN_BAR_SLOTS, counts.length)];
  const caption = `Flagged rows every ${formatDuration(intervalSeconds)}, peaking at ${formatCount(maxCount, "row")}`;
  const renderBar = (count, index) => {
    const height = count && Math.max(4, (100 * count) / maxCount);
    return createSvg("rect", { x: `${index * slotPercent}%`, y: `${100 - height}%`, width: `${0.8 * slotPercent}%`, height: `${height}%` },
      createSvg("title", {}, `${formatCount(count, "row")} from ${formatDateTime(start + index * intervalSeconds)}`));
  };
  return h("div", {}, createSvg("svg", { class: "bars", role: "img", "aria-label": caption }, counts.map(renderBar)), renderNote(caption));
}
