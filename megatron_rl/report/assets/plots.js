// What all plots share: their look, and one range of steps.

const DOUBLE_CLICK_MS = 350;
const LONGEST_LABEL = 28; // A longer one would push its tooltip out of the chart.
const PLOTS = [];
let zoomedSteps = null;

/** Plotly reads some tags in a label, links among them, so a name must pass through here. */
function plotLabel(text) {
  const half = LONGEST_LABEL / 2;
  const short = text.length > LONGEST_LABEL ? `${text.slice(0, half)}…${text.slice(-half)}` : text;
  return short.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function themeColour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

function plotLayout() {
  const axis = { gridcolor: themeColour("grid"), zeroline: false, automargin: true };
  const lastStep = Math.max(...DATA.runs.map((run) => run.lastStep ?? 0));
  return {
    margin: { l: 44, r: 10, t: 8, b: 24 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: themeColour("muted") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: {
      bgcolor: themeColour("card"),
      bordercolor: themeColour("line"),
      font: { color: themeColour("ink") },
      namelength: -1,
    },
    // On a touch screen, a drag must scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    xaxis: {
      ...axis,
      ...(lastStep < 8 && { dtick: 1 }),
      ...(zoomedSteps && { range: [...zoomedSteps] }),
      nticks: 7,
      showgrid: false,
      showline: true,
      linecolor: themeColour("line"),
      hoverformat: ",d",
      spikethickness: 1,
      // Every chart spans the whole run, even if its metric starts late or ends early.
      autorangeoptions: { include: [0, lastStep], clipmin: -0.05 * lastStep - 0.1 },
    },
    yaxis: { ...axis, nticks: 7, ticklabelstandoff: 4, exponentformat: "e", hoverformat: ".5~g" },
  };
}

function drawPlot(target, traces, layout) {
  Plotly.newPlot(target, traces, layout, {
    displayModeBar: false,
    responsive: true,
    showTips: false,
    doubleClick: "autosize",
    doubleClickDelay: DOUBLE_CLICK_MS,
  });
  target.on("plotly_relayout", (change) => shareZoom(target, change));
  PLOTS.push(target);
}

/** Plotly also reports the halves of a double click as clicks, and the second may come after it. */
function onSingleClick(plot, action) {
  let timer;
  let doubleClickedAt = -Infinity;
  plot.on("plotly_click", ({ points }) => {
    clearTimeout(timer);
    if (Date.now() - doubleClickedAt > DOUBLE_CLICK_MS) {
      timer = setTimeout(action, DOUBLE_CLICK_MS, points);
    }
  });
  plot.on("plotly_doubleclick", () => {
    clearTimeout(timer);
    doubleClickedAt = Date.now();
  });
}

function shareZoom(source, change) {
  if (!("xaxis.range[0]" in change || "xaxis.autorange" in change)) return;
  zoomedSteps = change["xaxis.autorange"] ? null : [...source.layout.xaxis.range];
  for (const plot of PLOTS.filter((other) => other !== source)) {
    const zoom = zoomedSteps ? { "xaxis.range": [...zoomedSteps] } : { "xaxis.autorange": true };
    // Unlike `relayout`, `update` does not raise the event that leads here.
    Plotly.update(plot, {}, zoom);
  }
}
