"""Chooses the checkpoint to resume from, and refuses one that does not fit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_rl.checkpoint.manifest import (
    ADAPTER,
    ADAPTER_FILES,
    CRITIC_FILES,
    DEMONSTRATIONS,
    MANIFEST,
    PROCESSOR,
    PROMPTS,
    RENDERING,
    SHUFFLE,
    TASKS,
    TOWER,
    DamageError,
    Manifest,
)
from megatron_rl.checkpoint.store import TRACKER, Store, find_checkpoint
from megatron_rl.config import SavingConfig
from megatron_rl.errors import InputError
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.util.secrets import masked_texts
from megatron_rl.util.text import excerpt

# An earlier release read and rendered data otherwise, so its fingerprints prove no change.
_DATA = {PROMPTS: "prompt-data", DEMONSTRATIONS: "expert-data"}
_OF_DATA = (PROMPTS, DEMONSTRATIONS, TASKS, SHUFFLE)  # A task's key starts as a run's does.
_WITHOUT_FLAG = {ADAPTER: "none", TOWER: "frozen", PROCESSOR: "none"}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest
    with_optimizer: bool = True
    with_data_position: bool = True

    @classmethod
    def open(cls, folder: Path, ranks: Ranks) -> "Checkpoint":
        """Collective. Never falls back: it names a sound checkpoint, and the user decides."""
        try:
            manifest = Manifest.read(folder)
            manifest.verify(folder, ranks)
        except DamageError as damage:
            raise InputError(f"{damage}. {_sound_alternative(folder, ranks)}") from None
        return cls(folder, manifest)

    def on_new_data(self, identity: Mapping[str, Any], save: str | None) -> "Checkpoint":
        """Applies --reset-data-position, unless this run has applied it to this data already."""
        stored = self.manifest
        is_own = save and Path(save).resolve() == self.folder.parent.resolve()
        is_same = _of_data(stored.identity) == _of_data(identity)
        if is_own and is_same and stored.settings.get("reset-data-position"):
            return self
        others = {k: v for k, v in stored.identity.items() if not k.startswith(_OF_DATA)}
        manifest = replace(
            stored,
            identity=others | _of_data(identity),
            run_state=replace(stored.run_state, prompts_drawn=0, experts_drawn=0, task_prompts={}),
        )
        return replace(self, manifest=manifest, with_data_position=False)

    def check_identity(
        self, identity: Mapping[str, Any], settings: Mapping[str, Any], note: Callable[[str], None]
    ) -> None:
        stored, identity = ({**_WITHOUT_FLAG, **own} for own in (self.manifest.identity, identity))
        if stored.pop(RENDERING, None) != identity[RENDERING]:
            for name, setting in _DATA.items():
                then, now = (own[name].split(",")[0] for own in (stored, identity))
                is_alike = then == now or self.manifest.settings.get(setting) == settings.get(
                    setting
                )
                if is_alike and stored.pop(name) != identity[name]:
                    note(
                        f"--{setting} had {then} and has {now}, with other tokens or labels. If "
                        "the data is the same, this release has corrected how it is read"
                    )
        changes = {
            name: f"{name} ({excerpt(stored[name], 60)} then, {excerpt(value, 60)} now)"
            for name, value in identity.items()
            if name in stored and stored[name] != value
        }
        if changes:
            is_data = all(name.startswith(_OF_DATA) for name in changes)
            raise InputError(
                f"cannot resume from {self.folder}, since this changed: "
                f"{'; '.join(changes.values())}. Restore it, "
                + "go on with the new data with --reset-data-position, " * is_data
                + "or start a new run in another --save folder"
            )


def _of_data(identity: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in identity.items() if name.startswith(_OF_DATA)}


def checkpoint_to_resume(saving: SavingConfig, ranks: Ranks) -> Checkpoint | None:
    """Collective."""
    source = saving.load or saving.save
    if source is None:
        return None
    if continued := _continuation(saving, ranks):
        return continued
    folder = find_checkpoint(Path(source), saving.ckpt_step)
    save = Path(saving.save).resolve() if saving.save else None
    if folder is None:
        if Path(source).resolve() != save:
            raise InputError(f"--load {source} holds no checkpoint")
        return None
    if save and save != folder.parent.resolve() and Store(save).latest():
        raise InputError(
            f"--save {saving.save} already holds a run's checkpoints; leave out --load to resume "
            "that run, or choose a new --save folder"
        )
    return replace(Checkpoint.open(folder, ranks), with_optimizer=not saving.no_load_optim)


def _continuation(saving: SavingConfig, ranks: Ranks) -> Checkpoint | None:
    """Flags that say where to start apply once, so that a requeued job goes on."""
    start = {
        "load": saving.load,
        "ckpt-step": saving.ckpt_step,
        "no-load-optim": saving.no_load_optim,
    }
    is_given = saving.load or saving.no_load_optim or saving.ckpt_step is not None
    latest = Store(Path(saving.save)).latest() if saving.save and is_given else None
    if latest is None:
        return None
    try:
        manifest = Manifest.read(latest)
        stored = {name: manifest.settings.get(name) for name in start}
        if masked_texts(stored) != masked_texts(start):
            return None
        manifest.verify(latest, ranks)
    except DamageError:
        return None  # --ckpt-step is then the way round the damage.
    return Checkpoint(latest, manifest)


def weights_folder(path: Path, step: int | None, ranks: Ranks) -> Path:
    """Collective. A checkpoint to take weights from, which is verified if it is ours."""
    folder = find_checkpoint(path, step)
    if folder is None:
        raise InputError(f"{path} holds no torch_dist checkpoint")
    if folder.name == CRITIC_FILES and (folder.parent / MANIFEST).exists():
        raise InputError(f"{folder} is a critic, which only --critic-load {folder.parent} takes")
    if (folder / MANIFEST).exists() and Checkpoint.open(folder, ranks).manifest.has_adapter:
        raise InputError(
            f"{folder} holds only an adapter; merge it into its base with `megatron-rl export`, "
            f"or train it further with --lora-adapter-path {folder / ADAPTER_FILES}"
        )
    return folder


def _sound_alternative(folder: Path, ranks: Ranks) -> str:
    store = Store(folder.parent)
    newest_first = sorted(store.steps(), reverse=True)
    for step in sorted(newest_first, key=lambda step: store.folder(step).name > folder.name):
        if store.folder(step).name != folder.name:
            try:
                Manifest.read(store.folder(step)).verify(store.folder(step), ranks)
            except InputError:
                continue
            return f"{store.folder(step)} is sound; choose it with --ckpt-step {step}"
    if (folder / ".metadata").exists() and not (folder / MANIFEST).exists():
        return "If it is Megatron-LM's, start from it with --pretrained-checkpoint"
    return f"No other checkpoint there is sound; to start afresh, delete it and {TRACKER}"
