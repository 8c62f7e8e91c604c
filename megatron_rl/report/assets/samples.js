// Browses the samples by run, step, reward and text.

const SAMPLES_A_PAGE = 8;
const ALL_STEPS = "all";
let shownSamples = SAMPLES_A_PAGE;

const chosenRun = () => DATA.runs[byId("sample-run").value];

function showSamples() {
  byId("sample-notes").append(...DATA.runs.flatMap((run) => run.sampleNotes.map(note)));
  const places = [...DATA.runs.keys()].filter((place) => DATA.runs[place].sampleSteps.length);
  if (!places.length) {
    byId("sample-controls").hidden = true;
    byId("sample-count").textContent = "There are no samples to show. Training logs them under --log-samples.";
    return;
  }
  byId("sample-run-label").hidden = !IS_COMPARISON;
  byId("sample-run").append(...places.map((place) => new Option(DATA.runs[place].name, place)));
  byId("sample-finish").append(new Option("Any", ""), ...finishReasons().map((reason) => new Option(reason, reason)));
  listenToControls();
  listSteps(Infinity);
  listSamples();
}

function finishReasons() {
  const samples = DATA.runs.flatMap((run) => run.sampleSteps.flatMap((step) => step.samples));
  return [...new Set(samples.map((sample) => sample.finish))].filter(Boolean).sort();
}

function listenToControls() {
  byId("sample-controls").addEventListener("input", ({ target }) => {
    const step = byId("sample-step").value;
    if (target.id === "sample-run") listSteps(step === ALL_STEPS ? step : Number(step));
    listSamples();
  });
  for (const [id, change] of [["earlier-step", -1], ["later-step", 1]]) {
    byId(id).addEventListener("click", () => {
      byId("sample-step").selectedIndex += change;
      listSamples();
    });
  }
  byId("more-samples").addEventListener("click", () => listSamples(shownSamples + 4 * SAMPLES_A_PAGE));
}

/** Goes to the samples of a run at the step that is nearest to this one. */
function openSamples(place, step) {
  byId("sample-run").value = place;
  for (const id of ["sample-finish", "least-reward", "most-reward", "sample-search"]) byId(id).value = "";
  listSteps(step);
  listSamples();
  if (Number(byId("sample-step").value) !== step) {
    byId("sample-count").prepend(`The page has no samples of step ${grouped(step)}, so these are the nearest. `);
  }
  byId("samples").scrollIntoView();
}

function listSteps(wanted) {
  const steps = chosenRun().sampleSteps.map(({ step }) => step);
  const select = byId("sample-step");
  select.replaceChildren(new Option("All", ALL_STEPS), ...steps.map((step) => new Option(grouped(step), step)));
  const nearer = (best, step) => (Math.abs(best - wanted) < Math.abs(step - wanted) ? best : step);
  select.value = wanted === ALL_STEPS ? wanted : steps.reduce(nearer);
}

function listSamples(count = SAMPLES_A_PAGE) {
  const select = byId("sample-step");
  const steps = chosenRun().sampleSteps.filter(({ step }) => [ALL_STEPS, String(step)].includes(select.value));
  const held = steps.flatMap(({ step, tasks, samples }) =>
    samples.map((sample) => ({ ...sample, step, task: tasks[sample.task] })),
  );
  const found = held.filter(sampleFilter()).sort(sampleOrder());
  shownSamples = Math.min(count, found.length);
  byId("sample-list").replaceChildren(...runsOfOneGroup(found.slice(0, count)).map(groupCard));
  byId("sample-count").textContent = sampleCount(found, held, steps);
  byId("more-samples").hidden = found.length <= count;
  byId("earlier-step").disabled = select.selectedIndex <= 1;
  byId("later-step").disabled = select.selectedIndex === select.length - 1;
}

function sampleCount(found, held, steps) {
  const logged = steps.reduce((sum, step) => sum + step.logged, 0);
  const rewards = found.map(({ reward }) => reward).filter(Number.isFinite);
  const mean = rewards.reduce((sum, reward) => sum + reward, 0) / rewards.length;
  return [
    found.length < held.length ? `${grouped(found.length)} of ` : "",
    counted(held.length, "sample"),
    rewards.length ? `, with a mean reward of ${formatNumber(mean)}.` : ".",
    logged > held.length ? ` Another ${grouped(logged - held.length)} did not fit on the page.` : "",
  ].join("");
}

function sampleFilter() {
  const [least, most] = [byId("least-reward").valueAsNumber, byId("most-reward").valueAsNumber];
  const [finish, search] = [byId("sample-finish").value, byId("sample-search").value.toLowerCase()];
  const isBounded = !Number.isNaN(least) || !Number.isNaN(most);
  return (sample) =>
    (!isBounded || (Number.isFinite(sample.reward) && !(sample.reward < least || sample.reward > most))) &&
    (!finish || sample.finish === finish) &&
    (!search || textsOf(sample).some((text) => text?.toLowerCase().includes(search)));
}

function textsOf({ task, segments, failure }) {
  const messages = [...task.prompt, ...segments.flat()];
  return [task.label, failure, ...messages.flatMap((one) => [one.reasoning, one.content, ...one.calls])];
}

/** Samples without a reward come last in either direction. */
function sampleOrder() {
  const direction = Number(byId("sample-order").value);
  const rank = ({ reward }) => (Number.isFinite(reward) ? direction * reward : Number.MAX_VALUE);
  return (a, b) => direction && rank(a) - rank(b);
}

/** Splits samples where the group changes, so that neighbours show their prompt once. */
function runsOfOneGroup(samples) {
  const groups = [];
  for (const sample of samples) {
    const previous = groups.at(-1)?.[0];
    if (previous?.task === sample.task && previous.group === sample.group) groups.at(-1).push(sample);
    else groups.push([sample]);
  }
  return groups;
}

function groupCard(samples) {
  const { step, group, task } = samples[0];
  const title = element("h3", `Step ${grouped(step)}${group === null ? "" : `, group ${group}`}`);
  const label = task.label !== null && messageBlock({ role: "label", content: task.label, calls: [] });
  const prompt = element("div.task", title, task.prompt.map(messageBlock), label);
  return element("article.card.sample-group", prompt, element("div.replies", samples.map(sampleBlock)));
}

function sampleBlock(sample) {
  const mood = sample.advantage > 0 ? ".good" : sample.advantage < 0 ? ".bad" : "";
  const facts = element(
    "div.sample-facts",
    element(`span.badge.reward${mood}`, `reward ${formatNumber(sample.reward)}`),
    sample.advantage !== null && element("span", `advantage ${formatNumber(sample.advantage)}`),
    sample.tokens !== null && element("span", counted(sample.tokens, "token")),
    sample.index !== null && element("span", `sample ${sample.index}`),
    sample.finish === "length" && element("span.badge.warn", "truncated"),
    sample.finish === "failed" && element("span.badge.bad", "failed"),
  );
  const segments = sample.segments.flatMap((messages, place) => [
    sample.segments.length > 1 && element("h4", `Segment ${place + 1} of ${sample.segments.length}`),
    ...messages.map(messageBlock),
  ]);
  return element("div.sample", facts, sample.failure && element("pre.failure", sample.failure), segments);
}

function messageBlock({ role, reasoning, content, calls }) {
  const isEmpty = !reasoning && !content && !calls.length;
  const block = element(
    "div.message",
    role !== "response" && element("div.role", role),
    reasoning ? element("pre.reasoning", reasoning) : null,
    content ? element("pre", content) : null,
    calls.map((call) => element("pre.call", call)),
    isEmpty && element("i.hint", "empty"),
  );
  block.dataset.role = role;
  return block;
}
