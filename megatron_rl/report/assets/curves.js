// A chart for each metric. The main ones are drawn at once, and the others when they are opened.

const MOST_MARKED_POINTS = 40;
const WARNED_METRICS = new Map([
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
    "Drag to zoom, and double-click to zoom out.",
    hasSamples && "Click a point to read the nearest samples.",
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
  const plots = charts.map(() => element("div.plot"));
  // A plot takes its width from the grid, so the grid must be complete before any is drawn.
  grid.append(...charts.map((chart, place) => chartCard(chart, plots[place])));
  charts.forEach((chart, place) => drawChart(chart, plots[place]));
}

function chartCard(chart, plot) {
  const title = element("h3", chart.title ?? chart.key);
  const card = element(
    "figure.card.chart",
    element("figcaption", title, scaleButton(chart, plot)),
    element("div.readings", chart.title !== null && element("code", chart.key), lastValues(chart)),
    plot,
    chart.curves.filter((curve) => curve.brokenCount).map(brokenNote),
  );
  card.dataset.key = chart.key;
  return card;
}

function lastValues(chart) {
  const values = chart.curves.map((curve) => {
    const colour = IS_COMPARISON && swatch(runColour(curve.run));
    const value = element("span.last", colour, formatNumber(curve.last));
    value.title = `The last value of ${DATA.runs[curve.run].name}`;
    return value;
  });
  return element(IS_COMPARISON ? "span.last-values.several" : "span.last-values", values);
}

/** A spike flattens the rest of its curve, which a logarithmic axis brings back. */
function scaleButton(chart, plot) {
  const values = chart.curves.flatMap((curve) => curve.y);
  if (values.some((value) => value < 0) || !values.some((value) => value > 0)) return null;
  const toggle = button("button.scale", "log", () => {
    const isLog = plot.layout.yaxis.type !== "log";
    toggle.setAttribute("aria-pressed", isLog);
    Plotly.relayout(plot, { "yaxis.type": isLog ? "log" : "linear", "yaxis.autorange": true });
  });
  toggle.setAttribute("aria-pressed", false);
  toggle.title = "Logarithmic axis";
  return toggle;
}

function brokenNote(curve) {
  const run = IS_COMPARISON ? `${DATA.runs[curve.run].name}: ` : "";
  const steps = `${counted(curve.brokenCount, "step")}, first at ${grouped(curve.brokenSteps[0])}`;
  return element("p.broken", `✕ ${run}NaN or infinite in ${steps}`);
}

function drawChart(chart, plot) {
  const traces = [valueTrace, trendTrace, brokenTrace].flatMap((trace) => chart.curves.map(trace));
  const layout = { ...plotLayout(), shapes: warningLines(chart) };
  // Plotly would give a flat curve a range of ±1, in which a learning rate looks like 0.
  if (new Set(chart.curves.flatMap((curve) => curve.y)).size === 1) layout.yaxis.rangemode = "tozero";
  // The crosses for NaN sit along the top, on an axis of their own.
  layout.yaxis2 = { overlaying: "y", range: [0, 1], visible: false, fixedrange: true };
  drawPlot(plot, traces.filter(Boolean), layout);
  onSingleClick(plot, (points) => {
    const sampled = points.filter((one) => DATA.runs[one.data.meta].sampleSteps.length);
    const point = sampled.find((one) => DATA.runs[one.data.meta] === chosenRun()) ?? sampled[0];
    if (point) openSamples(point.data.meta, point.x);
  });
}

function runTrace(curve) {
  const dash = ["solid", "dash", "dot"][Math.floor(curve.run / RUN_COLOURS.length) % 3];
  return {
    type: "scatter",
    name: plotLabel(DATA.runs[curve.run].name),
    meta: curve.run,
    line: { color: runColour(curve.run), width: 2, dash },
  };
}

function valueTrace(curve) {
  const trace = { ...runTrace(curve), x: curve.x, y: curve.y, marker: { size: 5 } };
  trace.mode = curve.x.length <= MOST_MARKED_POINTS ? "lines+markers" : "lines";
  return curve.trend ? { ...trace, opacity: 0.35, line: { ...trace.line, width: 1 } } : trace;
}

function trendTrace(curve) {
  return curve.trend && { ...runTrace(curve), x: curve.trend.x, y: curve.trend.y, mode: "lines", hoverinfo: "skip" };
}

function brokenTrace(curve) {
  return curve.brokenCount > 0 && {
    ...runTrace(curve),
    x: curve.brokenSteps,
    y: curve.brokenSteps.map(() => 0.96),
    yaxis: "y2",
    mode: "markers",
    marker: { symbol: "x", size: 8, color: themeColour("bad") },
    hovertemplate: "NaN or infinite",
  };
}

function warningLines(chart) {
  const key = chart.key.replace("actor/usual/", "actor/");
  return DATA.runs.flatMap((run, place) =>
    run.warnings
      .filter((warning) => WARNED_METRICS.get(warning.kind) === key)
      .map(({ step }) => ({
        type: "line", x0: step, x1: step, y0: 0, y1: 1, yref: "paper",
        line: { color: IS_COMPARISON ? runColour(place) : themeColour("warn"), width: 1.5, dash: "dot" },
      })),
  );
}
