"""From the command line and --config to a Config, and back to a file."""

import argparse
import difflib
import json
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import Field, fields
from importlib.resources import files
from itertools import combinations
from pathlib import Path
from typing import Any

import yaml

from megatron_rl.config import Config
from megatron_rl.config.config_file import expand_variables, read_config_file
from megatron_rl.config.megatron_flags import ARCHITECTURE, PASS_THROUGH, SETTLED
from megatron_rl.config.parser import Parser, explained
from megatron_rl.config.settings import Flag, flag_name, fraction, json_object
from megatron_rl.errors import InputError
from megatron_rl.util.text import excerpt

_USAGE = "%(prog)s --hf-checkpoint NAME {--prompt-data|--expert-data} PATH --train-iters N [FLAGS]"
# Of each pair, the command line's choice also overrides the other one in --config.
_ALTERNATIVES = (
    ("bf16", "fp32"),
    ("train_iters", "num_epoch"),
    ("micro_batch_size", "max_tokens_per_gpu"),
    ("colocate", "rollout_num_gpus"),
    ("accumulate_allreduce_grads_in_fp32", "grad_reduce_in_bf16"),
)
# Switches that upstream needs beside a coefficient. Here the coefficient is enough.
_COMPANIONS = {
    "use_kl_loss": "grpo_kl_beta",
    "rl_inference_logprobs_is_correction": "rl_importance_sampling_truncation_coef",
    "use_opd": "opd_teacher_load",
    "rl_partial_rollouts": "rl_generation_lag",
}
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
_PATH_WORDS = ("PATH", "DIR", "FILE", "TEMPLATE", "NAME_OR_DIR", ("NAME", "PATH"))
_MEGATRON_TABLES: dict[str, dict[str, Any]] = {
    "Passed through to megatron-core": {name: row.parse for name, row in PASS_THROUGH.items()},
    "Checked against the model's config": ARCHITECTURE,
    "Accepted with a note, as they change nothing": {n: row.parse for n, row in SETTLED.items()},
}


def parse_flags(
    argv: Sequence[str], prog: str = "megatron-rl train", usage: str = _USAGE
) -> Config:
    parser = _FlagParser(prog, usage)
    given = parser.read(argv)
    if "config" in given:
        path = Path(given.pop("config"))
        stored = parser.read_file(path)
        for pair in _ALTERNATIVES:
            if any(given.get(name) for name in pair):
                stored = {name: value for name, value in stored.items() if name not in pair}
        given = stored | given
    return _to_config(given)


def to_yaml(config: Config) -> str:
    """Returns text that is valid as --config."""
    settings = to_settings(config)
    for name, flag in _own_flags():
        if flag.metavar in _PATH_WORDS and (key := flag_name(name)[2:]) in settings:
            settings[key] = json.loads(json.dumps(settings[key]).replace("$", "$$"))
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def to_reward_arguments(config: Config) -> dict[str, Any]:
    """Returns every setting, unset ones too, under our name and under slime's and ms-swift's."""
    given = {name.replace("-", "_"): value for name, value in to_settings(config).items()}
    spellings = {name: flag.aliases + _PEER_NAMES.get(name, ()) for name, flag in _own_flags()}
    return given | {
        spelling.lstrip("-").replace("-", "_"): given.get(name)
        for name, others in spellings.items()
        for spelling in (name, *others)
    }


def to_settings(config: Config) -> dict[str, Any]:
    """Returns the settings by flag name, in JSON's types."""
    values = {
        item.name: getattr(getattr(config, section), item.name)
        for section, kind in _sections()
        for item in fields(kind)
    }
    named = {
        flag_name(name)[2:]: value
        for name, value in {**values, **config.megatron}.items()
        if value is not None and value != ()
    }
    return json.loads(json.dumps(named))


def _sections() -> Iterator[tuple[str, Any]]:
    return ((item.name, item.default_factory) for item in fields(Config) if item.name != "megatron")


def _own_flags() -> Iterator[tuple[str, Flag]]:
    return ((item.name, item.metadata["flag"]) for _, kind in _sections() for item in fields(kind))


def _to_config(given: dict[str, Any]) -> Config:
    for first, second in _ALTERNATIVES:
        if given.get(first) and given.get(second):
            raise InputError(f"give {flag_name(first)} or {flag_name(second)}, not both")
    if given.get("bf16") is False:
        given.setdefault("fp32", True)
    for companion, coefficient in _COMPANIONS.items():
        if given.pop(companion, False) and given.get(coefficient) is None:
            raise InputError(f"{flag_name(companion)} needs {flag_name(coefficient)}")
    sections = {
        section: kind(**{f.name: given.pop(f.name) for f in fields(kind) if f.name in given})
        for section, kind in _sections()
    }
    return Config(
        **sections,
        megatron={k: v for k, v in given.items() if v is not False or k not in PASS_THROUGH},
    )


class _FlagParser:
    def __init__(self, prog: str, usage: str) -> None:
        self._flags: dict[str, Flag] = {}
        self._parser = Parser(
            prog=prog,
            usage=usage,
            argument_default=argparse.SUPPRESS,
            epilog=" ".join(
                f"{title}: {', '.join(map(flag_name, table))}.\n"
                for title, table in _MEGATRON_TABLES.items()
            ),
            formatter_class=_HelpFormatter,
        )
        self._parser.add_argument(
            "--config", metavar="FILE.yaml", help="these same names; the command line wins"
        )
        for _, kind in _sections():
            group = self._parser.add_argument_group(kind.__doc__)
            for item in fields(kind):
                self._add(group, item.name, item.metadata["flag"], _help(item), item.default)
                if item.name == "grpo_clamp_eps_upper":
                    self._add(group, "eps_clip", Flag("", fraction), "sets both bounds")
        hidden = dict.fromkeys(_COMPANIONS)
        for table in _MEGATRON_TABLES.values():
            hidden.update(table)
        for name, parse in hidden.items():
            self._add(self._parser, name, Flag("", parse), argparse.SUPPRESS)

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        namespace, unknown = self._parser.parse_known_args(argv)
        if unknown:
            raise InputError(self._explain_unknown(unknown[0]))
        given = {name: _frozen(value) for name, value in vars(namespace).items()}
        if "eps_clip" in given:
            both = given.pop("eps_clip")
            if given.setdefault("grpo_clamp_eps_lower", both) != both:
                raise InputError("--eps-clip and --grpo-clamp-eps-lower disagree; give one")
            given.setdefault("grpo_clamp_eps_upper", both)
        return given

    def read_file(self, path: Path) -> dict[str, Any]:
        try:
            entries = read_config_file(path, _FREE_TEXT)
            for (first, _), (second, _) in combinations(entries, 2):
                if first in self._flags and self._flags[first] is self._flags.get(second):
                    raise InputError(f"{first[2:]} and {second[2:]} are the same setting; give one")
            return self.read([w for name, value in entries for w in self._words(name, value)])
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def _words(self, name: str, value: Any) -> list[str]:
        """One entry of a file, as it would be typed."""
        flag = self._flags.get(name)
        if flag is None:
            raise InputError(self._explain_unknown(name))
        if value is None:
            return []
        if flag.parse is None:
            if not isinstance(value, bool):
                raise InputError(f"{name[2:]} must be true or false, not {value!r}")
            return [name if value else _negation(name)]
        if isinstance(flag.metavar, tuple):
            pairs = list(value.items()) if isinstance(value, dict) else value
            if not isinstance(pairs, list):
                raise InputError(f"{name[2:]} must be a list of [{', '.join(flag.metavar)}]")
            pairs = pairs if all(isinstance(pair, list | tuple) for pair in pairs) else [pairs]
            return [w for pair in pairs for w in (name, *(_word(name, flag, i) for i in pair))]
        items = value if flag.many and isinstance(value, list) else [value]
        return [f"{name}={_word(name, flag, item)}" for item in items]

    def _add(self, group: Any, name: str, flag: Flag, help: str, default: Any = None) -> None:
        names = [flag_name(name), *flag.aliases]
        self._flags.update(dict.fromkeys(names, flag))
        if flag.parse is None:
            negation = _negation(names[0])
            self._flags[negation] = flag
            on, off = (
                (argparse.SUPPRESS, f"do not {help}") if default else (help, argparse.SUPPRESS)
            )
            group.add_argument(*names, dest=name, action="store_true", help=on)
            group.add_argument(negation, dest=name, action="store_false", help=off)
            return
        options: dict[str, Any] = {"choices": flag.choices, "metavar": flag.metavar}
        if not flag.choices and not flag.metavar:
            options["metavar"] = "NAME" if name.endswith("_key") else "N"
        if isinstance(flag.metavar, tuple):
            options.update(action="append", nargs=len(flag.metavar))
        elif flag.many:
            options.update(action="extend", nargs="+")
        group.add_argument(*names, dest=name, type=explained(flag.parse), help=help, **options)

    def _explain_unknown(self, word: str) -> str:
        name = word.partition("=")[0]
        if not name.startswith("-"):
            return f"{word!r} belongs to no flag; quote a value that has spaces"
        listing = files(__package__).joinpath("megatron_lm_flags.txt").read_text().splitlines()
        if any(name[2:] in line.split() for line in listing if not line.startswith("#")):
            return f"{name} is a Megatron-LM flag that megatron_rl does not support; remove it"
        nearest = difflib.get_close_matches(name.replace("_", "-"), list(self._flags), n=1)
        return f"unknown flag {name}" + (f"; did you mean {nearest[0]}?" if nearest else "")


class _HelpFormatter(argparse.HelpFormatter):
    def _fill_text(self, text: str, width: int, indent: str) -> str:

        paragraphs = (part.strip() for part in text.strip().split("\n"))
        return "\n\n".join(textwrap.fill(p, width, break_on_hyphens=False) for p in paragraphs)


def _word(name: str, flag: Flag, value: Any) -> str:
    if isinstance(value, dict) and flag.parse is json_object:
        return json.dumps(value, default=str)
    is_number_for_a_name = isinstance(flag.metavar, tuple) and type(value) is int
    if not (isinstance(value, str) or is_number_for_a_name):
        raise InputError(f"{name[2:]} cannot be {excerpt(repr(value))}; quote it if it is text")
    return expand_variables(str(value)) if flag.metavar in _PATH_WORDS else str(value)


def _help(item: Field[Any]) -> str:
    shows_default = item.default not in (None, (), "") and not isinstance(item.default, bool)
    return item.metadata["flag"].help + (f" ({item.default})" if shows_default else "")


def _negation(name: str) -> str:
    return f"--{name[5:]}" if name.startswith("--no-") else f"--no-{name[2:]}"


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
