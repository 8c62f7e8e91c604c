"""Finds what PPO's critic starts from, and refuses a model that does not fit the run."""

from dataclasses import dataclass, replace
from pathlib import Path

from megatron_rl.backends.frozen import CriticOrigin, ModelOrigin
from megatron_rl.backends.megatron.adapter_places import check_adapter
from megatron_rl.backends.megatron.layout import check_frozen_model
from megatron_rl.checkpoint.manifest import CRITIC_FILES, MANIFEST, MODEL_FILES, Manifest
from megatron_rl.checkpoint.store import find_checkpoint
from megatron_rl.config import Config
from megatron_rl.errors import InputError
from megatron_rl.models.adapters.adapter import Adapter
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.codec import Codec
from megatron_rl.models.limits import LengthLimit
from megatron_rl.models.source import ModelSource
from megatron_rl.models.value_head import is_classifier
from megatron_rl.planning.frozen_models import check_vocabulary, find_model
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.util.keys import derive_seed

FLAG = "--critic-load"


@dataclass(frozen=True)
class CriticPlan:
    name: str | None  # As the flag gives it.
    origin: CriticOrigin
    codec: Codec
    limit: LengthLimit
    has_trained_head: bool = False

    @property
    def source(self) -> ModelSource:
        return self.codec.source

    def describe(self) -> str:
        head = "its trained head" if self.has_trained_head else "a new head"
        adapter = "an adapter on " if self.origin.adapter else ""
        return f"{adapter}{self.name or 'the initial model'}, with {head}"

    def from_step(self, step: int) -> "CriticPlan":
        return replace(self, origin=replace(self.origin, first_step=step))


def plan_critic(
    config: Config, codec: Codec, adapter: Adapter | None, ranks: Ranks
) -> CriticPlan | None:
    """Collective. `adapter` is the policy's."""
    if config.spec.critic is None:
        return None
    if not (name := config.critic.critic_load):
        own = adapter and _critics_adapter(adapter, codec.source, config)
        return CriticPlan(None, CriticOrigin(None, own), codec, LengthLimit())
    try:
        return _other_model(name, config, codec, adapter, ranks)
    except InputError as error:
        cause = str(error).removeprefix(f"--hf-checkpoint {name} ")
        raise type(error)(f"{FLAG} {name}: {cause}") from None


def _other_model(
    name: str, config: Config, codec: Codec, adapter: Adapter | None, ranks: Ranks
) -> CriticPlan:
    has_critic = _has_critic(Path(name), config.model.train_backend)
    origin = find_model(name, config.model, codec.source, ranks)
    if has_critic:
        folder = Path(origin.checkpoint or "") / CRITIC_FILES
        source = ModelSource(folder / MODEL_FILES).with_images(config.model.processor_kwargs)
        origin = ModelOrigin(source, folder)
    source, limit = origin.source, origin.source.length_limit
    has_head = is_classifier(source) or has_critic
    theirs = codec if source is codec.source else Codec(source, apply_chat_template=False)
    check_vocabulary(theirs, codec, may_add=True)  # Reward models often add a pad token.
    if config.model.train_backend == "megatron":
        architecture = Architecture.of(source, as_critic=True)
        check_frozen_model(architecture, config.layout)
        limit = architecture.length_limit
    if adapter:
        from megatron_rl.models.adapters.resolve import alike_adapter  # PEFT is slow to import.

        alike = alike_adapter(adapter, source.on_backend(config.model.train_backend))
        adapter = _critics_adapter(alike, source, config)
    return CriticPlan(name, CriticOrigin(origin, adapter), theirs, limit, has_head)


def _has_critic(path: Path, backend: str) -> bool:
    """Refuses one that cannot be taken. An export, the usual way round, has only the policy."""
    folder = find_checkpoint(path) if path.is_dir() else None
    if not (folder and (folder / MANIFEST).exists() and (manifest := Manifest.read(folder)).critic):
        return False
    if manifest.has_adapter:
        raise InputError("its critic is an adapter, which only a resume of that run can load")
    if manifest.backend != backend:
        raise InputError(f"its critic loads only with --train-backend {manifest.backend}")
    return True


def _critics_adapter(adapter: Adapter, source: ModelSource, config: Config) -> Adapter:
    """A critic has no output layer to adapt."""
    layers = {k: own for k, own in adapter.projections.items() if k != adapter.vocabulary.head}
    if not layers:
        raise InputError("the critic needs an adapter on more than the output layer")
    own = replace(adapter, projections=layers, seed=derive_seed(adapter.seed, "critic"))
    if (role := config.spec.critic) and config.model.train_backend == "megatron":
        check_adapter(own, Architecture.of(source, as_critic=True), role.layout)
    return own
