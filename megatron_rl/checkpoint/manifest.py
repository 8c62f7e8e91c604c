"""The file that makes a folder a checkpoint. It is written last."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from hashlib import file_digest
from pathlib import Path
from typing import Any

import xxhash

from megatron_rl.config.tasks import UNNAMED
from megatron_rl.errors import InputError, refuse_newer
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.util.files import atomic_write
from megatron_rl.util.text import excerpt

MANIFEST = "megatron_rl_manifest.json"
MODEL_FILES = "hf"  # The config and tokenizer, so that an export needs nothing else.
ADAPTER_FILES = "adapter"  # A LoRA run's adapter, as PEFT stores it.
POOL_FILES = "pool"  # The groups of partial rollouts that no step has taken yet.
CRITIC_FILES = "critic"  # A checkpoint of its own, with the config and tokenizer of its model.
CURRICULUM_FILE = "curriculum.safetensors"
# A checkpoint has the lowest that can hold it. 2 added an adapter in place of the model; 3 the
# pool, a lag above 1, named tasks and a curriculum; and 4 a critic.
FORMAT_VERSION = 4
INITIAL_WEIGHTS = "the initial weights"  # A key of the identity, as is the next.
ADAPTER = "the adapter"
TOWER, PROCESSOR = "the vision tower", "--processor-kwargs"
PROMPTS = "the tokens or labels of --prompt-data"
DEMONSTRATIONS = "the tokens of --expert-data"
TASKS = "the tasks' shares"
SHUFFLE = "--rollout-shuffle"
# The identity's key for which rules read and rendered the data. The first release stored none.
RENDERING = "the rendering of --expert-data"

_MODEL = ("the model's ", "the tokenizer", "the EOS ids")


@dataclass
class RunState:
    """The only record of a run's progress."""

    step: int = 0
    policy_version: int = 0  # The steps that the weights have trained.
    generator_version: int | None = None  # The same, as of the generator's last sync.
    prompts_drawn: int = 0
    experts_drawn: int = 0
    learning_rates: list[float] = field(default_factory=list)  # One for each update.
    task_prompts: Mapping[str, int] = field(default_factory=dict)  # Of those drawn, by name.
    critic_steps: int = 0  # Since the critic was new.
    critic_learning_rates: list[float] = field(default_factory=list)

    @property
    def cursors(self) -> Counter[str]:
        """Where each task's stream of prompts has come to."""
        return Counter(self.task_prompts or {UNNAMED: self.prompts_drawn})

    def move_cursors(self, drawn: Counter[str]) -> None:
        cursors = self.cursors + drawn
        self.prompts_drawn = cursors.total()
        self.task_prompts = {task: count for task, count in sorted(cursors.items()) if task}


class DamageError(InputError):
    """A checkpoint is not as it was written."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    run_state: RunState
    identity: dict[str, Any]  # What a resume must not change.
    settings: dict[str, Any]
    trainer: dict[str, Any]  # The optimizer, the schedule and the layout.
    metrics: dict[str, float]  # The step's, in case the run dies before it logs them.
    files: dict[str, dict[str, Any]]
    critic: dict[str, Any] = field(default_factory=dict)  # Its optimizer and schedule.

    @property
    def backend(self) -> str:
        return self.trainer["layout"]["backend"]

    @property
    def has_adapter(self) -> bool:
        return ADAPTER in self.identity

    @property
    def has_pool(self) -> bool:
        return any(Path(name).parts[0] == POOL_FILES for name in self.files)

    def write(self, folder: Path) -> None:
        has_later_files = self.has_pool or self.files.keys() & {ahead_file(1), CURRICULUM_FILE}
        version = 3 if has_later_files or TASKS in self.identity else 1 + self.has_adapter
        content = {"format_version": 4 if self.critic else version, **asdict(self)}
        if not self.critic:
            del content["critic"], content["run_state"]["critic_steps"]
            del content["run_state"]["critic_learning_rates"]
        if not self.run_state.task_prompts:
            del content["run_state"]["task_prompts"]
        with atomic_write(folder / MANIFEST) as file:
            file.write(json.dumps({**content, "checksum": _checksum(content)}, indent=1).encode())

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            content = read_content(folder)
            if content.pop("checksum") != _checksum(content):
                raise DamageError(f"{folder} is damaged: {MANIFEST} has been changed")
            del content["format_version"]
            return cls(run_state=RunState(**content.pop("run_state")), **content)
        except InputError:
            raise
        except FileNotFoundError:
            raise DamageError(f"{folder} is not a whole checkpoint: it has no {MANIFEST}") from None
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            raise DamageError(f"{folder} is damaged: {MANIFEST} cannot be read") from None

    def verify(self, folder: Path, ranks: Ranks) -> None:
        """Collective. Reads every byte, each rank a share of the files."""
        problems = []
        for name in sorted(self.files)[ranks.rank :: ranks.size]:
            if not ((folder / name).is_file() and ".." not in Path(name).parts):
                problems.append(f"{name} is missing")
            elif describe_file(folder / name) != self.files[name]:
                problems.append(f"{name} has another size or checksum than was written")
        if problems := ranks.concatenate(problems):
            raise DamageError(f"{folder} is damaged: {problems[0]}")


def ahead_file(lead: int) -> str:
    """Returns the name of the recording of a step that was generated ahead. The next has lead 0."""
    return f"generated_ahead_{lead + 1}.parquet" if lead else "generated_ahead.parquet"


def read_content(folder: Path) -> dict[str, Any]:
    """Returns the manifest as it is stored, without verifying anything."""
    content = json.loads((folder / MANIFEST).read_bytes())
    refuse_newer(folder, content["format_version"], FORMAT_VERSION)
    return content


def describe_files(folder: Path, ranks: Ranks) -> dict[str, dict[str, Any]]:
    """Collective."""
    found: Iterable[Path] = sorted(folder.rglob("*")) if ranks.rank == 0 else []
    names = ranks.concatenate([str(path.relative_to(folder)) for path in found if path.is_file()])
    own = [(name, describe_file(folder / name)) for name in names[ranks.rank :: ranks.size]]
    return dict(sorted(ranks.concatenate(own)))


def describe_file(path: Path) -> dict[str, Any]:
    with path.open("rb", buffering=0) as file:
        digest = file_digest(file, xxhash.xxh3_128)
        return {"bytes": file.tell(), "xxh3_128": digest.hexdigest()}


def _checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


@dataclass(frozen=True)
class AdapterBase:
    """What a checkpoint of a LoRA run says of the base model, which it does not hold."""

    adapter: Path  # The checkpoint's PEFT folder.
    hf_checkpoint: str
    pretrained_checkpoint: str | None
    bf16: bool  # The fingerprint is of the weights in the run's precision.
    fingerprint: str
    model: Mapping[str, Any]  # Its config and tokenizer, as the run's identity has them.

    @classmethod
    def of(cls, folder: Path, manifest: Manifest) -> "AdapterBase":
        settings = manifest.settings
        return cls(
            folder / ADAPTER_FILES,
            settings["hf-checkpoint"],
            settings.get("pretrained-checkpoint"),
            settings["bf16"],
            manifest.identity[INITIAL_WEIGHTS],
            {name: value for name, value in manifest.identity.items() if name.startswith(_MODEL)},
        )

    def check_model(self, identity: Mapping[str, Any]) -> None:
        for name, then in self.model.items():
            if identity.get(name, then) != then:
                raise InputError(
                    f"{self.adapter} was trained on another model: {name} was {excerpt(then, 60)}, "
                    f"and is now {excerpt(identity[name], 60)}"
                )

    def check(self, fingerprint: str) -> None:
        if fingerprint != self.fingerprint:
            raise InputError(
                f"{self.adapter} was trained on other weights: the base's fingerprint was "
                f"{self.fingerprint}, and is now {fingerprint}. The run loaded them from "
                f"{self.pretrained_checkpoint or self.hf_checkpoint}"
            )
