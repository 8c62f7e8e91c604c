// Builds elements and words. Every text enters the page as a text node, and is never parsed.
"use strict";

const DATA = JSON.parse(document.getElementById("data").textContent);
const IS_COMPARISON = DATA.runs.length > 1;
const RUN_COLOURS = 10; // The styles have that many, for each theme.

const byId = (id) => document.getElementById(id);
const runColourName = (place) => `run-${place % RUN_COLOURS}`;
const grouped = (count) => count.toLocaleString("en-US");
const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
const hint = (text) => element("p.hint", text);
const note = (text) => element("p.note", text);

/** `kind` is a tag and its classes, as in "p.note". Children that are null or false are left out. */
function element(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  made.append(...children.flat().filter((child) => child != null && child !== false));
  return made;
}

function button(kind, text, action) {
  const made = element(kind, text);
  made.addEventListener("click", action);
  return made;
}

function swatch(colour) {
  const made = element("span.swatch");
  made.style.background = colour;
  return made;
}

/** Past the last colour, a run's line is dashed, and its swatch is striped to match. */
function runSwatch(place) {
  const colour = `var(--${runColourName(place)})`;
  return swatch(place < RUN_COLOURS ? colour : `repeating-linear-gradient(90deg, ${colour} 0 4px, transparent 0 6px)`);
}

function runLabel(place, text = DATA.runs[place].label) {
  const made = element("span.run-label", runSwatch(place), element("bdi", text));
  made.title = DATA.runs[place].name;
  return made;
}

function table(kind, headings, rows) {
  const head = element("thead", element("tr", headings.map((text) => element("th", text))));
  const body = rows.map((cells) => element("tr", cells.map((cell) => element("td", cell))));
  return element(kind, head, element("tbody", body));
}

/** A value that is not finite arrives as text, and is shown as it is. */
function formatNumber(value) {
  if (typeof value !== "number") return value ?? "none";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e7)) return Number(value.toPrecision(3)).toExponential();
  return value.toLocaleString("en-US", size < 1e3 ? { maximumSignificantDigits: 4 } : { maximumFractionDigits: 0 });
}

function formatDuration(seconds) {
  const [size, unit] = seconds >= 7200 ? [3600, "h"] : seconds >= 120 ? [60, "min"] : [1, "s"];
  const digits = seconds < 1 ? { maximumFractionDigits: 3 } : { maximumSignificantDigits: 3 };
  return `${(seconds / size).toLocaleString("en-US", digits)} ${unit}`;
}
