// What all plots share: their look, their tooltip, and one range of steps.
// Plotly only draws. It is given no text of a run, since it would read the tags in it.

const PLOTS = new Map(); // From each plot's element to the function that draws it.
const STALE_PLOTS = new Set();
const LAST_STEP = Math.max(1, ...DATA.runs.map((run) => run.lastStep ?? 0));
let zoomedSteps = null;

const shownSteps = () => zoomedSteps ?? [-0.03 * LAST_STEP, 1.03 * LAST_STEP];
const isShownStep = (step) => step >= shownSteps()[0] && step <= shownSteps()[1];

function themeColour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

function plotLayout() {
  const axis = { gridcolor: themeColour("grid"), zeroline: false, automargin: true, nticks: 7 };
  const [first, last] = shownSteps();
  return {
    margin: { l: 44, r: 10, t: 8, b: 24 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: themeColour("muted") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    showlegend: false,
    xaxis: {
      ...axis,
      ...(last - first < 8 && { dtick: 1 }),
      range: [first, last],
      showgrid: false,
      showline: true,
      linecolor: themeColour("line"),
    },
    yaxis: { ...axis, ticklabelstandoff: 4, exponentformat: "e" },
  };
}

/**
 * Draws `figure()` into `target`, and again after each zoom. `pick` takes a position and the axes,
 * and returns the point there: its `x` and `y`, its tooltip's `lines`, and what a tap should `open`.
 * Returns the function that draws the plot again.
 */
function drawPlot(target, figure, pick) {
  const draw = () => {
    STALE_PLOTS.delete(target);
    Plotly.react(target, { ...figure(), config: { staticPlot: true, responsive: true } });
  };
  const [tooltip, ring] = [element("div.tooltip"), element("div.ring")];
  const leave = () => [tooltip, ring].forEach((part) => part.remove());
  const hover = (place) => {
    if (STALE_PLOTS.has(target)) draw();
    const point = pick(place, axesOf(target));
    if (!point) return leave();
    tooltip.replaceChildren(...point.lines);
    tooltip.classList.toggle("left", point.x > target.clientWidth / 2);
    Object.assign(ring.style, { left: `${point.x}px`, top: `${point.y}px` });
    target.append(tooltip, ring);
  };
  onGestures(target, {
    hover,
    leave,
    tap: (place) => (pick(place, axesOf(target))?.open ?? hover)(place),
    doubleTap: zoomOut,
    drag: (...ends) => zoomTo(ends.map(axesOf(target).stepAt)),
  });
  PLOTS.set(target, draw);
  draw();
  return draw;
}

/** Converts between values and pixels from the plot's corner. */
function axesOf({ _fullLayout: { xaxis, yaxis } }) {
  return {
    xOf: (step) => xaxis._offset + xaxis.c2p(step),
    yOf: (value) => yaxis._offset + yaxis.c2p(value),
    yOfShare: (share) => yaxis._offset + (1 - share) * yaxis._length,
    stepAt: (x) => xaxis.p2c(Math.min(Math.max(x - xaxis._offset, 0), xaxis._length)),
  };
}

/** However short the drag, the range keeps a whole step. */
function zoomTo(ends) {
  const [first, last] = [Math.min(...ends), Math.max(...ends)];
  if (first === last) return;
  const spare = Math.max(1 - (last - first), 0) / 2;
  navigate(() => setZoom([first - spare, last + spare]));
}

function zoomOut() {
  if (zoomedSteps) navigate(() => setZoom(null));
}

function setZoom(steps) {
  if (String(steps) === String(zoomedSteps)) return;
  zoomedSteps = steps;
  byId("zoom-out").hidden = !steps;
  redrawPlots();
}

/** Drawing is slow, so the plots out of sight wait their turns, and the page answers meanwhile. */
function redrawPlots() {
  for (const [target, draw] of PLOTS) {
    const { top, bottom } = target.getBoundingClientRect();
    STALE_PLOTS.add(target);
    if (bottom > 0 && top < innerHeight) draw();
    else setTimeout(() => STALE_PLOTS.has(target) && draw(), 50);
  }
}

function startPlots() {
  byId("zoom-out").addEventListener("click", zoomOut);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redrawPlots);
}
