// The settings. Where runs are compared, those that differ come first.

function showSettings() {
  const runs = DATA.runs.map((run) => new Map(run.settings));
  const flags = [...new Set(runs.flatMap((settings) => [...settings.keys()]))];
  const differs = (flag) => runs.some((settings) => settings.get(flag) !== runs[0].get(flag));
  const target = byId("setting-tables");
  if (!flags.length) {
    target.append(hint("There is no config.yaml to take the settings from."));
    return;
  }
  if (IS_COMPARISON) target.append(differingSettings(flags.filter(differs), runs));
  const shared = flags.filter((flag) => !differs(flag));
  if (shared.length) target.append(sharedSettings(shared, runs[0]));
}

function differingSettings(flags, runs) {
  if (!flags.length) return hint("The runs have the same settings.");
  const cell = (value) => (value === undefined ? element("i.hint", "not set") : element("div.value", value));
  const rows = flags.map((flag) => [flag, ...runs.map((settings) => cell(settings.get(flag)))]);
  const headings = ["Differs", ...runs.map((_, place) => runLabel(place))];
  return element("div.card.scrolls", table("table.differing", headings, rows));
}

function sharedSettings(flags, settings) {
  const entries = flags.map((flag) => element("div", element("dt", flag), element("dd.value", settings.get(flag))));
  const title = `${counted(flags.length, "setting")}${IS_COMPARISON ? " in common" : ""}`;
  const summary = element("summary", element("b", title));
  const group = element("details.group", summary, element("dl.card.shared", entries));
  group.open = !IS_COMPARISON;
  return group;
}
