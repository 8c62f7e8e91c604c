// Shows one sample: its outcome, and its turns, each marked with who wrote it.

const MARK_BADGES = new Map([
  ["given", ["span.badge", "given, not sampled here"]],
  ["error", ["span.badge.bad", "failed call"]],
]);
// These would be invisible, or would turn the text around them back to front.
const HIDDEN_CHARACTERS = /([\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2066-\u2069\ufeff])/;
const IMAGE_MARK = /<image:([0-9a-f]{32})>/;
const THUMBNAILS = new Map(DATA.runs.flatMap((run) => run.sampleSteps.flatMap((step) => Object.entries(step.thumbnails ?? {}))));

function sampleBlock(sample) {
  const segments = sample.segments.flatMap((messages, place) => [
    sample.segments.length > 1 && element("h4", `Segment ${place + 1} of ${sample.segments.length}`),
    ...messages.map(messageBlock),
  ]);
  const isUnsampled = !sample.segments.flat().some(({ mark }) => mark === "sampled");
  const failure = sample.failure && element("pre.failure", visibleText(sample.failure));
  const nothing = isUnsampled && hint("Nothing was sampled.");
  return element("div.sample", sampleFacts(sample), failure, segments, nothing, sample.values && valueBlock(sample.values));
}

/** Each sampled token with the critic's value under it. They are drawn when the block is opened. */
function valueBlock(pairs) {
  const values = pairs.map(([, value]) => value).filter((value) => value !== null);
  const lowest = values.reduce((a, b) => Math.min(a, b));
  const highest = values.reduce((a, b) => Math.max(a, b));
  const range = `from ${formatNumber(lowest)} to ${formatNumber(highest)}`;
  const block = element("details.values", element("summary", `The critic's value before each token, ${range}`));
  const cell = ([text, value]) => {
    const shown = element("span.token", element("span", visibleText(text.replaceAll("\n", "↵"))), value !== null && element("small", formatNumber(value)));
    shown.style.setProperty("--share", value === null ? 0 : (value - lowest) / (highest - lowest || 1));
    return shown;
  };
  block.addEventListener("toggle", () => block.append(element("div", pairs.map(cell))), { once: true });
  return block;
}

function sampleFacts({ outcome, isTruncated, reward, failure, advantage, tokens, index, segments }) {
  const isPenalty = outcome === "failed" || failure !== null;
  const mood = isPenalty ? "" : advantage > 0 ? ".good" : advantage < 0 ? ".bad" : "";
  const rewardText = reward === null ? "no reward" : `${isPenalty ? "failure reward" : "reward"} ${formatNumber(reward)}`;
  const failedCalls = segments.flat().filter(({ mark }) => mark === "error").length;
  return element(
    "div.sample-facts",
    !["scored", "truncated"].includes(outcome) && element(`span.badge.${outcome === "failed" ? "bad" : "warn"}`, outcome),
    isTruncated && element("span.badge.warn", "truncated"),
    element(`span.badge.reward${mood}`, rewardText),
    element("span", advantage === null ? "left out of training" : `advantage ${formatNumber(advantage)}`),
    tokens !== null && element("span", counted(tokens, "token")),
    index !== null && element("span", `sample ${index}`),
    failedCalls > 0 && element("span.bad", "has a failed call"),
  );
}

function messageBlock({ role, reasoning, content, calls, mark }) {
  const isBlank = !reasoning && !content?.trim() && !calls.length;
  const badge = MARK_BADGES.has(mark) && element(...MARK_BADGES.get(mark));
  const block = element(
    "div.message",
    role !== "response" && element("div.message-head", element("span.role", role), badge),
    reasoning ? element("pre.reasoning", visibleText(reasoning)) : null,
    content && !isBlank ? element("pre", withImages(content)) : null,
    calls.map((call) => element("pre.call", visibleText(call ?? ""))),
    isBlank && element("i.hint", content ? `only white space: ${JSON.stringify(content)}` : "empty"),
  );
  Object.assign(block.dataset, { role, mark: mark ?? "" });
  return block;
}

/** An image's mark becomes its thumbnail, if the page has that. */
function withImages(text) {
  return text.split(IMAGE_MARK).map((part, place) => {
    if (place % 2 === 0) return visibleText(part);
    if (!THUMBNAILS.has(part)) return `<image:${part}>`;
    return Object.assign(element("img"), { src: `data:image/jpeg;base64,${THUMBNAILS.get(part)}`, alt: "an image", title: part });
  });
}

function visibleText(text) {
  const code = (character) => `U+${character.charCodeAt(0).toString(16).toUpperCase().padStart(4, "0")}`;
  const parts = document.createDocumentFragment();
  text.split(HIDDEN_CHARACTERS).forEach((part, place) => parts.append(place % 2 ? element("span.code", code(part)) : part));
  return parts;
}
