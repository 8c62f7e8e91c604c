// A chart for each metric. The main ones are drawn at once, and the others when they are opened.

const MOST_MARKED_POINTS = 40;
const MOST_BOLD_POINTS = 100;
const CROSS_ROWS = 4;
const WARNED_METRICS = new Map([
  ["failures", "rollout/failed_ratio"],
  ["constant_rewards", "rollout/reward/mean"],
  ["truncation", "rollout/truncated_ratio"],
  ["entropy_collapse", "actor/entropy"],
  ["drift", "actor/rollout_logprob_diff"],
]);

function showCurves() {
  const main = DATA.charts.filter((chart) => chart.title !== null);
  byId("curve-hint").textContent = curveHint(main);
  byId("curve-notes").append(...DATA.curveNotes.map(note));
  addCharts(byId("main-charts"), main);

  const groups = new Map();
  for (const chart of DATA.charts.filter((chart) => chart.title === null)) {
    const prefix = chart.key.includes("/") ? `${chart.key.split("/")[0]}/` : "other";
    groups.set(prefix, [...(groups.get(prefix) ?? []), chart]);
  }
  byId("other-charts").append(...[...groups].map(([prefix, charts]) => chartGroup(prefix, charts)));
  if (!groups.size) byId("other-charts").append(hint("There are no further metrics."));
}

function curveHint(charts) {
  if (!DATA.charts.length) return "No step has finished yet.";
  if (!charts.length) return "The metrics are under More metrics, below.";
  const hasTrend = charts.some((chart) => chart.curves.some((curve) => curve.trend));
  const hasSamples = DATA.runs.some((run) => run.sampleSteps.length);
  return [
    "Curves are drawn by step, with their last value above them.",
    hasTrend && "A bold line is the mean of the faint one.",
    "Drag across a chart to zoom.",
    hasSamples && "Click or tap a point to read the training samples of its step.",
  ].filter(Boolean).join(" ");
}

function chartGroup(prefix, charts) {
  const grid = element("div.grid");
  const names = charts.map((chart) => chart.key.replace(prefix, "")).join(", ");
  const summary = element("summary", element("b", prefix), element("span.hint", names));
  const group = element("details.group", summary, grid);
  group.addEventListener("toggle", () => addCharts(grid, charts), { once: true });
  return group;
}

function addCharts(grid, charts) {
  const views = charts.map((chart) => ({ chart, plot: element("div.plot"), isLog: false }));
  // A plot takes its width from the grid, so the grid must be complete before any is drawn.
  grid.append(...views.map(chartCard));
  for (const view of views) {
    view.draw = drawPlot(view.plot, () => chartFigure(view), (place, axes) => pickPoint(view, place, axes));
  }
}

function chartCard(view) {
  const { chart, plot } = view;
  const title = element("h3", chart.title ?? chart.key);
  const card = element(
    "figure.card.chart",
    element("figcaption", title, scaleButton(view)),
    element("div.readings", chart.title !== null && element("code", chart.key), lastValues(chart)),
    plot,
    chart.curves.filter((curve) => curve.brokenCount).map(brokenNote),
  );
  card.dataset.key = chart.key;
  return card;
}

function lastValues(chart) {
  const values = chart.curves.map((curve) => {
    const colour = IS_COMPARISON && runSwatch(curve.run);
    const value = element("span.last", colour, formatNumber(curve.last));
    value.title = `The last value of ${DATA.runs[curve.run].name}`;
    return value;
  });
  return element(IS_COMPARISON ? "span.last-values.several" : "span.last-values", values);
}

/** A spike flattens the rest of its curve, which a logarithmic axis brings back. */
function scaleButton(view) {
  const values = view.chart.curves.flatMap((curve) => curve.y);
  if (values.some((value) => value < 0) || !values.some((value) => value > 0)) return null;
  const toggle = button("button.scale", "log", () => {
    view.isLog = !view.isLog;
    toggle.setAttribute("aria-pressed", view.isLog);
    view.draw();
  });
  toggle.setAttribute("aria-pressed", false);
  toggle.title = "Logarithmic axis";
  return toggle;
}

function brokenNote(curve) {
  const run = IS_COMPARISON ? `${DATA.runs[curve.run].label}: ` : "";
  const steps = `${counted(curve.brokenCount, "step")}, first at ${grouped(curve.brokenSteps[0])}`;
  return element("p.broken", `✕ ${run}NaN or infinite in ${steps}`);
}

function chartFigure({ chart, isLog }) {
  const kinds = [valueTrace, trendTrace, spikeTrace, brokenTrace];
  const data = kinds.flatMap((trace) => chart.curves.map((curve) => trace(curve, chart)));
  const layout = { ...plotLayout(), shapes: warningLines(chart) };
  Object.assign(layout.yaxis, { type: isLog ? "log" : "linear", range: valueRange(chart, isLog) });
  // The crosses for NaN sit along the top, on an axis of their own.
  layout.yaxis2 = { overlaying: "y", range: [0, 1], visible: false };
  return { data: data.filter(Boolean), layout };
}

/** Fits the values of the steps that are shown, and leaves the top to the crosses. */
function valueRange(chart, isLog) {
  const shown = chart.curves.flatMap(shownValues);
  const values = isLog ? shown.filter((value) => value > 0).map(Math.log10) : shown;
  if (!values.length) return [0, 1];
  let [low, high] = [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
  // A flat curve is set against 0, so that its size can be read.
  if (low === high) [low, high] = isLog ? [low - 1, high + 1] : [Math.min(low, 0), low ? Math.max(high, 0) : 1];
  const rows = Math.min(chart.curves.filter((curve) => curve.brokenCount).length, CROSS_ROWS);
  return [low - 0.06 * (high - low), high + (0.06 + 0.12 * rows) * (high - low)];
}

/** Where a zoom lies between two points, such as two evaluations, it shows the line between them. */
function shownValues({ x, y }) {
  const inside = y.filter((_, at) => isShownStep(x[at]));
  const next = x.findIndex((step) => step > shownSteps()[1]);
  return inside.length || next < 1 ? inside : y.slice(next - 1, next + 1);
}

function crossHeight(curve, chart) {
  const row = chart.curves.filter((other) => other.brokenCount).indexOf(curve) % CROSS_ROWS;
  return 0.96 - 0.08 * row;
}

function runTrace(curve) {
  const dash = ["solid", "dash", "dot"][Math.floor(curve.run / RUN_COLOURS) % 3];
  return { type: "scatter", meta: curve.run, line: { color: themeColour(runColourName(curve.run)), width: 2, dash } };
}

const shownCount = (curve) => curve.x.filter(isShownStep).length;
const showsTrend = (curve) => curve.trend !== null && (!zoomedSteps || shownCount(curve) > MOST_BOLD_POINTS);

function valueTrace(curve, chart) {
  const trace = { ...runTrace(curve), x: curve.x, y: curve.y, marker: { size: 5 } };
  trace.mode = shownCount(curve) <= MOST_MARKED_POINTS ? "lines+markers" : "lines";
  // The noise of many runs adds up, and would drown their means.
  const opacity = Number(themeColour("faint")) * (chart.curves.length > 2 ? 0.5 : 1);
  return showsTrend(curve) ? { ...trace, opacity, line: { ...trace.line, width: 1 } } : trace;
}

function trendTrace(curve) {
  return showsTrend(curve) && { ...runTrace(curve), x: curve.trend.x, y: curve.trend.y, mode: "lines" };
}

/** The faint line would hide its spikes, so they are drawn again in full colour. */
function spikeTrace(curve) {
  const tips = curve.spikes.map((step) => curve.x.indexOf(step)).filter((at) => at >= 0);
  const around = (values) => tips.flatMap((at) => [values[at - 1], values[at], values[at + 1], null]);
  const trace = runTrace(curve);
  return showsTrend(curve) && tips.length > 0 && {
    ...trace,
    x: around(curve.x),
    y: around(curve.y),
    mode: "lines+markers",
    line: { ...trace.line, width: 1 },
    marker: { size: tips.flatMap(() => [0, 5, 0, 0]), opacity: 1, line: { width: 0 } },
  };
}

function brokenTrace(curve, chart) {
  const height = crossHeight(curve, chart);
  return curve.brokenCount > 0 && {
    ...runTrace(curve),
    x: curve.brokenSteps,
    y: curve.brokenSteps.map(() => height),
    yaxis: "y2",
    mode: "markers",
    marker: { symbol: "x", size: 9, color: themeColour(IS_COMPARISON ? runColourName(curve.run) : "bad") },
  };
}

function pickPoint({ chart, isLog }, place, axes) {
  const pointAt = (curve, step, y) => ({ curve, step, x: axes.xOf(step), y, isHidden: !isShownStep(step) });
  const lines = chart.curves.map((curve) =>
    curve.x.flatMap((step, at) => (isLog && curve.y[at] <= 0 ? [] : pointAt(curve, step, axes.yOf(curve.y[at])))),
  );
  const marks = chart.curves.flatMap((curve, at) => {
    const height = axes.yOfShare(crossHeight(curve, chart));
    const spikes = lines[at].filter(({ step }) => curve.spikes.includes(step));
    return [...spikes, ...curve.brokenSteps.map((step) => pointAt(curve, step, height))];
  });
  const point = nearestPoint(place, lines, marks);
  if (!point) return null;
  const hasSamples = DATA.runs[point.curve.run].sampleSteps.length > 0;
  const open = hasSamples ? () => openSamples(point.curve.run, point.step) : null;
  return { ...point, lines: tooltipLines(chart, point), open };
}

function tooltipLines(chart, { curve: picked, step }) {
  const rows = chart.curves.map((curve) => {
    const value = curve.brokenSteps.includes(step) ? "NaN or infinite" : curve.y[curve.x.indexOf(step)];
    const kind = curve === picked ? "div.picked" : "div";
    return value !== undefined && element(kind, IS_COMPARISON && runLabel(curve.run), element("span", formatNumber(value)));
  });
  return [element("div", `Step ${grouped(step)}`), ...rows.filter(Boolean)];
}

function warningLines(chart) {
  const key = chart.key.replace("actor/usual/", "actor/");
  return DATA.runs.flatMap((run, place) =>
    run.warnings
      .filter((warning) => WARNED_METRICS.get(warning.kind) === key)
      .map(({ step }) => ({
        type: "line", x0: step, x1: step, y0: 0, y1: 1, yref: "paper",
        line: { color: themeColour(IS_COMPARISON ? runColourName(place) : "warn"), width: 1.5, dash: "dot" },
      })),
  );
}
