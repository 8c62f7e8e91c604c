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
    drawTiming(timing, plot);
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

function drawTiming(timing, plot) {
  const x = timing.firstSteps.map((first, place) => (first + timing.lastSteps[place]) / 2);
  const filled = timing.window > 1 ? 1 : 0.85;
  const width = timing.firstSteps.map((first, place) => filled * (timing.lastSteps[place] - first + 1));
  const bars = timing.phases.map((phase) => ({
    type: "bar", x, y: phase.means, width,
    name: plotLabel(phase.name),
    marker: { color: phaseColour(phase), line: { width: 0 } },
  }));
  const whole = {
    type: "scatter", x, y: timing.stepMeans,
    name: "Whole step",
    mode: x.length > 1 ? "lines" : "markers",
    // Without overlap the bars already end at this line, so it only adds its value to the tooltip.
    line: { color: themeColour("ink"), width: timing.overlaps ? 1.5 : 0 },
  };
  const layout = { ...plotLayout(), barmode: "stack" };
  Object.assign(layout.yaxis, { ticksuffix: " s", hoverformat: ".3~g" });
  drawPlot(plot, [...bars, whole], layout);
}
