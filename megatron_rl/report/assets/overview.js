// The top of the page: which runs these are, how far they got, and their warnings.

function showOverview() {
  const heading = IS_COMPARISON ? `${DATA.runs.length} runs compared` : DATA.runs[0].name;
  document.title = `${heading} · megatron-rl`;
  byId("heading").textContent = heading;
  byId("runs").append(...DATA.runs.map(runSummary));
  if (IS_COMPARISON) byId("legend").append(...DATA.runs.map((_, place) => runLabel(place)));
  byId("warnings").append(...DATA.runs.flatMap((run, place) => run.warnings.map((one) => warningCard(one, place))));
  byId("footer").textContent = `Made by megatron-rl ${DATA.release}.`;
}

function runSummary(run, place) {
  const settings = new Map(run.settings);
  const planned = Number(settings.get("--train-iters"));
  const facts = [
    settings.get("--hf-checkpoint"),
    run.lastStep === null
      ? "no step yet"
      : `step ${grouped(run.lastStep)}${planned ? ` of ${grouped(planned)}` : ""}`,
    run.timing && formatDuration(run.timing.seconds),
    run.warnings.length ? counted(run.warnings.length, "warning") : "no warnings logged",
  ];
  const spans = facts.filter(Boolean).map((fact) => element("span.fact", fact));
  return element("p.run", IS_COMPARISON && runLabel(place), spans);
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
