// For each run, a bar for each step that is split by phase, and a table of the totals.

const PHASE_COLOURS = new Map([
  ["time/sync_weight", "#a884d8"],
  ["time/rollout", "#5b8fe0"],
  ["time/reward", "#efc04a"],
  ["time/train", "#48b08c"],
  ["time/save_checkpoint", "#e58bb4"],
  ["time/eval", "#ef9355"],
  ["", "#aab2bd"],
]);

const phaseColour = (phase) => PHASE_COLOURS.get(phase.key) ?? "#8c6d4f";

function showTimings() {
  DATA.runs.forEach(({ timing }, place) => {
    const title = IS_COMPARISON && element("h3", runLabel(place));
    if (!timing) {
      byId("timings").append(element("div.card", title, hint("No training step has been timed.")));
      return;
    }
    const plot = element("div.plot");
    const parts = element("div.timing", plot, phaseTable(timing));
    byId("timings").append(element("div.card", title, parts, hint(timingHint(timing))));
    drawPlot(plot, () => timingFigure(timing), (at, axes) => pickBar(timing, at, axes));
  });
}

function phaseTable(timing) {
  const row = (name, seconds) => [
    name,
    formatDuration(seconds / timing.steps),
    formatDuration(seconds),
    timing.seconds > 0 ? `${((100 * seconds) / timing.seconds).toFixed(1)}%` : "",
  ];
  const rows = timing.phases.map((phase) => row([swatch(phaseColour(phase)), phase.name], phase.seconds));
  rows.push(row("Whole step", timing.seconds));
  return table("table.phases", ["Phase", "A step", "In all", "Share"], rows);
}

function timingHint({ window, overlaps, slowest, firstEvaluation }) {
  return [
    window > 1 && `Each bar is the mean of ${grouped(window)} steps; More metrics has each phase's spikes.`,
    overlaps &&
      "Under --rl-generation-lag, the next step's generation can overlap training, so the phases " +
      "may add up to more than the whole step, which is the line.",
    `The slowest step was ${grouped(slowest.step)}, at ${formatDuration(slowest.seconds)}.`,
    firstEvaluation !== null &&
      `Step 0 only evaluates. It took ${formatDuration(firstEvaluation)}, which is not counted here.`,
  ].filter(Boolean).join(" ");
}

const barMiddles = (timing) => timing.firstSteps.map((first, place) => (first + timing.lastSteps[place]) / 2);
const barHeight = (timing, place) =>
  Math.max(timing.stepMeans[place], timing.phases.reduce((sum, phase) => sum + phase.means[place], 0));

function timingFigure(timing) {
  const x = barMiddles(timing);
  const filled = timing.window > 1 ? 1 : 0.85;
  const width = timing.firstSteps.map((first, place) => filled * (timing.lastSteps[place] - first + 1));
  const bars = timing.phases.map((phase) => ({
    type: "bar", x, y: phase.means, width,
    marker: { color: phaseColour(phase), line: { width: 0 } },
  }));
  // Without overlap the bars already end at this line.
  const whole = timing.overlaps && {
    type: "scatter", x, y: timing.stepMeans,
    mode: x.length > 1 ? "lines" : "markers",
    line: { color: themeColour("ink"), width: 1.5 },
  };
  const layout = { ...plotLayout(), barmode: "stack" };
  const [first, last] = shownSteps();
  const shown = [...x.keys()].filter((place) => Math.abs(x[place] - (first + last) / 2) < (width[place] + last - first) / 2);
  const highest = Math.max(0, ...shown.map((place) => barHeight(timing, place)));
  Object.assign(layout.yaxis, { ticksuffix: " s", range: [0, 1.05 * highest || 1] });
  if (!zoomedSteps) layout.xaxis.range[1] = Math.max(last, LAST_STEP + 0.5); // The last bar stays whole.
  return { data: [...bars, whole].filter(Boolean), layout };
}

function pickBar(timing, { x }, axes) {
  const middles = barMiddles(timing).map(axes.xOf);
  const place = least([...middles.keys()], (at) => Math.abs(middles[at] - x));
  const [first, last] = [timing.firstSteps[place], timing.lastSteps[place]];
  if (last < shownSteps()[0] || first > shownSteps()[1]) return null;
  const row = (kind, name, seconds) => element(kind, element("span", name), element("span", formatDuration(seconds)));
  const lines = [
    element("div", first < last ? `Steps ${grouped(first)} to ${grouped(last)}` : `Step ${grouped(first)}`),
    ...timing.phases.map((phase) => row("div", [swatch(phaseColour(phase)), phase.name], phase.means[place])),
    row("div.picked", "Whole step", timing.stepMeans[place]),
  ];
  return { x: middles[place], y: axes.yOf(barHeight(timing, place)), lines };
}
