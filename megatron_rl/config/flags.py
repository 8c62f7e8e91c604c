"""From the command line and --config to a Config, and back to a file."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from megatron_rl.config import Config
from megatron_rl.config.config_file import read_config_file
from megatron_rl.config.flag_parser import PATH_WORDS, FlagParser, Reading
from megatron_rl.config.notes import default_notes
from megatron_rl.config.peer_flags import COMPANIONS, MAPPED, PASS_THROUGH
from megatron_rl.config.sections import OWN_FLAGS, SECTIONS, SettingsOrigin
from megatron_rl.config.settings import as_typed, flag_name
from megatron_rl.config.tasks import TaskSettings
from megatron_rl.config.variables import fill_variables
from megatron_rl.errors import InputError
from megatron_rl.util.problems import Problems
from megatron_rl.util.secrets import masked_settings, remember, secrets_in, secrets_of_environment

_PROG = "megatron-rl train"
_USAGE = "%(prog)s --hf-checkpoint NAME {--prompt-data|--expert-data} PATH --train-iters N [FLAGS]"
# Of each pair, the command line's choice also overrides the other one in --config.
_ALTERNATIVES = (
    ("bf16", "fp32"),
    ("train_iters", "num_epoch"),
    ("micro_batch_size", "max_tokens_per_gpu"),
    ("colocate", "rollout_num_gpus"),
    ("accumulate_allreduce_grads_in_fp32", "grad_reduce_in_bf16"),
)
# What peers' reward functions call these settings, beyond the aliases that the flags have.
_PEER_NAMES = {
    "rollout_max_response_len": ("max_completion_length",),
    "grpo_group_size": ("num_generations",),
    "rl_default_temperature": ("temperature",),
    "grpo_clamp_eps_lower": ("eps_clip",),
    "hf_checkpoint": ("model",),
    "save": ("output_dir",),
}
_FREE_TEXT = ("--system-prompt", "--prompt-template", "--rollout-stop")


def parse_flags(argv: Sequence[str]) -> Config:
    problems = Problems()
    config = read_flags(argv, problems)
    problems.refuse()
    return config


def read_flags(
    argv: Sequence[str], problems: Problems, prog: str = _PROG, usage: str = _USAGE
) -> Config:
    """Adds what is wrong to `problems`, and returns the config that the other flags give."""
    parser = FlagParser(prog, usage, problems)
    return _to_config(_over_files(parser.read(argv), parser, problems), problems)


def read_settings(settings: Mapping[str, Any], problems: Problems) -> Config:
    """Like `read_flags`, but takes each flag's value by its name with underscores."""
    parser = FlagParser(_PROG, _USAGE, problems)
    reading = parser.read_entries([(flag_name(name), value) for name, value in settings.items()])
    return _to_config(_over_files(reading, parser, problems), problems)


def to_yaml(config: Config) -> str:
    """Returns text that is valid as --config."""
    settings = to_settings(config)
    settings.pop("reset-data-position", None)  # Or the file would accept any later change of data.
    for own in (settings, *settings.get("tasks", {}).values()):
        for name, flag in OWN_FLAGS.items():
            if flag.metavar in PATH_WORDS and (key := flag_name(name)[2:]) in own:
                own[key] = json.loads(json.dumps(own[key]).replace("$", "$$"))
    return _dump(settings)


def has_users_layout(stored: bytes) -> bool:
    """Whether what `to_yaml` wrote has since got more than new values, such as a comment."""
    return _dump(yaml.safe_load(stored)).encode() != stored


def _dump(settings: Any) -> str:
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def to_reward_arguments(config: Config) -> dict[str, Any]:
    """Returns every real value, unset ones too, under our name and slime's and ms-swift's."""
    given = {name.replace("-", "_"): value for name, value in _by_flag(config, {}).items()}
    spellings = {name: flag.aliases + _PEER_NAMES.get(name, ()) for name, flag in OWN_FLAGS.items()}
    return given | {
        spelling.lstrip("-").replace("-", "_"): given.get(name)
        for name, others in spellings.items()
        for spelling in (name, *others)
    }


def to_settings(config: Config) -> dict[str, Any]:
    """Returns the settings as they may be stored, shown or sent: with their secrets masked."""
    settings = _by_flag(config, config.origin.unexpanded)
    for name, task in config.tasks.items():
        own = {flag_name(key)[2:]: value for key, value in {**task.own, **task.unexpanded}.items()}
        settings.setdefault("tasks", {})[name] = json.loads(
            json.dumps({"weight": task.weight} | own)
        )
    return masked_settings(settings)


def without_prompts(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the settings that take free text or JSON, as any of them may hold a prompt."""
    free = {
        flag_name(name)[2:] for name, flag in OWN_FLAGS.items() if flag.metavar in ("TEXT", "JSON")
    }
    kept = {name: value for name, value in settings.items() if name not in free}
    tasks = {name: without_prompts(own) for name, own in settings.get("tasks", {}).items()}
    return kept | {"tasks": tasks} if tasks else kept


def _by_flag(config: Config, replacements: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings by flag name, in JSON's types."""
    values = {name: config.get(name) for name in OWN_FLAGS}
    named = {
        flag_name(name)[2:]: value
        for name, value in {**values, **config.megatron, **replacements}.items()
        if value is not None and value != ()
    }
    return json.loads(json.dumps(named))


def _over_files(given: Reading, parser: FlagParser, problems: Problems) -> Reading:
    """Returns what was given, on top of each --config. A later file wins over an earlier one."""
    _spread_clip(given.values, problems)
    encoding, typed = given.values.get("data_encoding"), given.values.keys() - {"config"}
    in_files: set[str] = set()
    for path in reversed(given.values.pop("config", ())):
        stored = _read_file(path, encoding, given.notes, parser, problems)
        given, in_files = _over(given, stored), in_files | stored.values.keys()
    is_for_no_task = "eval_prompt_data" in typed - in_files and "tasks" not in typed
    if is_for_no_task and len(given.values.get("tasks", ())) > 1:
        problems.add(
            "--eval-prompt-data does not say which task grades the set; put it in a further "
            "--config, as in `tasks: {math: {eval-prompt-data: {all: math.jsonl}}}`"
        )
    return given


def _read_file(
    path: str, encoding: str | None, notes: list[str], parser: FlagParser, problems: Problems
) -> Reading:
    try:
        entries = read_config_file(Path(path), _FREE_TEXT, encoding, notes.append)
    except InputError as error:
        problems.add(f"{path}: {error}")
        problems.refuse()  # Without the file, other checks would only find its settings missing.
        raise
    stored = parser.read_entries(entries, f"{path}: ", expands=True)
    _spread_clip(stored.values, problems)
    if stored.values.pop("config", None):
        problems.add(f"{path}: a config file cannot name another; give --config twice")
    return stored


def _over(given: Reading, stored: Reading) -> Reading:
    rivals = [*_ALTERNATIVES, *((name, entry.target) for name, entry in MAPPED.items())]
    overridden = {name for pair in rivals if any(map(given.values.get, pair)) for name in pair}
    kept = {name: value for name, value in stored.values.items() if name not in overridden}
    values = kept | given.values
    if (earlier := kept.get("tasks")) and (later := given.values.get("tasks")):
        values["tasks"] = {n: earlier.get(n, {}) | later.get(n, {}) for n in earlier | later}
    return Reading(values, stored.typed | given.typed, given.notes)


def _spread_clip(values: dict[str, Any], problems: Problems) -> None:
    if (both := values.pop("eps_clip", None)) is not None:
        if values.setdefault("grpo_clamp_eps_lower", both) != both:
            problems.add("--eps-clip and --grpo-clamp-eps-lower disagree; give one")
        values.setdefault("grpo_clamp_eps_upper", both)


def _to_config(reading: Reading, problems: Problems) -> Config:
    given = dict(reading.values)
    remember(secrets_in(given) | secrets_of_environment())  # Before a note can quote one.
    tasks = _to_tasks(given.pop("tasks", {}), problems)
    spellings = {
        flag_name(name): word
        for name, flag in OWN_FLAGS.items()
        if (word := reading.typed.get(name, "")) in flag.aliases
    }
    notes = [*reading.notes, *_map_peers_flags(given, spellings, problems)]
    unexpanded = fill_variables(given, problems)
    notes += default_notes(reading.typed.values(), given, has_tasks=bool(tasks))
    for first, second in _ALTERNATIVES:
        if given.get(first) and given.get(second):
            problems.add(f"give {flag_name(first)} or {flag_name(second)}, not both")
    if given.get("bf16") is False:
        given.setdefault("fp32", True)
    if "seq_length" in given:
        given.setdefault("rollout_max_response_len", given["seq_length"])
    for companion, row in COMPANIONS.items():
        if given.pop(companion, False) and given.get(row.target) is None:
            problems.add(f"{flag_name(companion)} needs {flag_name(row.target)}")
    sections = {section: kind.of(given) for section, kind in SECTIONS.items()}
    peers = {name: value for name, value in given.items() if name not in OWN_FLAGS}
    return Config(
        **sections,
        megatron={k: v for k, v in peers.items() if v is not False or k not in PASS_THROUGH},
        tasks=tasks,
        origin=SettingsOrigin(tuple(notes), spellings, unexpanded),
    )


def _to_tasks(given: Mapping[str, Any], problems: Problems) -> dict[str, TaskSettings]:
    """Leaves out those with a weight of 0."""
    tasks = {}
    for name, values in given.items():
        own = dict(values)
        if weight := own.pop("weight", 1.0):
            unexpanded = fill_variables(own, problems, f"task {name}, in --config: ")
            tasks[name] = TaskSettings(weight, own, unexpanded)
    if given and not tasks:
        problems.add("every task has a weight of 0")
    return tasks


def _map_peers_flags(
    given: dict[str, Any], spellings: dict[str, str], problems: Problems
) -> Iterator[str]:
    """Puts our settings in the place of peers' flags, and yields a note that says so."""
    taken = []
    for name, entry in MAPPED.items():
        if (value := given.pop(name, False)) is False:
            continue
        try:
            settings = entry.settings(value, given)
        except ValueError as error:
            problems.add(f"{as_typed(name, value)} {error}")
            continue
        ours = " ".join(as_typed(*setting) for setting in settings.items())
        taken.append(f"{as_typed(name, value)} as {ours}")
        for target, wanted in settings.items():
            if target not in given:
                given[target], spellings[flag_name(target)] = wanted, flag_name(name)
            elif given[target] != wanted:
                problems.add(
                    f"{as_typed(name, value)} means {as_typed(target, wanted)}, but that is set to "
                    f"{given[target]}; give one"
                )
    if taken:
        yield f"took {'; '.join(taken)}"
