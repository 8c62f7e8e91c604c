// The top of the page: which runs these are, how each ended, and their warnings.

function showOverview() {
  const heading = IS_COMPARISON ? `${DATA.runs.length} runs compared` : DATA.runs[0].name;
  document.title = `${heading} · megatron-rl`;
  byId("heading").textContent = heading;
  const urgency = (card) => ["warn", "bad"].indexOf(card.dataset.tone);
  byId("runs").append(...DATA.runs.map(runSummary).sort((a, b) => urgency(b) - urgency(a)));
  byId("runs").classList.toggle("several", IS_COMPARISON);
  if (IS_COMPARISON) byId("legend").append(...DATA.runs.map((_, place) => runLabel(place)));
  byId("warnings").append(...DATA.runs.flatMap((run, place) => run.warnings.map((one) => warningCard(one, place))));
  byId("footer").textContent = `Made by megatron-rl ${DATA.release}.`;
  // The legend wraps, and what is scrolled to must stay clear of it.
  const nav = document.querySelector("nav");
  new ResizeObserver(() => document.documentElement.style.setProperty("--nav", `${nav.offsetHeight}px`)).observe(nav);
}

function runSummary(run, place) {
  const { state, tone, headline, message, findings } = run.ending;
  const lastSampled = run.sampleSteps.at(-1)?.step;
  const hasLink = state !== "finished" && tone !== "plain" && lastSampled !== undefined;
  const facts = [
    new Map(run.settings).get("--hf-checkpoint"),
    run.timing && formatDuration(run.timing.seconds),
    run.warnings.length > 0 && counted(run.warnings.length, "warning"),
  ];
  const card = element(
    "div.ending",
    IS_COMPARISON && runLabel(place, run.name),
    element(
      "div.warning-head",
      element("b.headline", headline),
      hasLink && button("button.link", "Read the last samples", () => openSamples(place, lastSampled)),
    ),
    message ? element("pre", visibleText(message)) : null,
    findings.map((finding) => element("p", finding)),
    element("p.run", facts.filter(Boolean).map((fact) => element("span.fact", fact))),
  );
  Object.assign(card.dataset, { state, tone });
  return card;
}

function warningCard(warning, place) {
  const hasSamples = DATA.runs[place].sampleSteps.length > 0;
  const head = element(
    "div.warning-head",
    element("b", `Step ${grouped(warning.step)}: ${warning.kind.replaceAll("_", " ")}`),
    IS_COMPARISON && runLabel(place),
    hasSamples && button("button.link", "Read the samples", () => openSamples(place, warning.step)),
  );
  return element("div.warning", head, element("p", warning.message));
}
