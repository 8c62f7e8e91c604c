"""Finds the teacher and a separate KL reference, and refuses one that does not fit the run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from megatron_rl.algorithms.columns import REFERENCE, TEACHER
from megatron_rl.backends.frozen import ModelOrigin
from megatron_rl.backends.megatron.layout import check_frozen_model
from megatron_rl.checkpoint.manifest import MANIFEST, MODEL_FILES, Manifest
from megatron_rl.checkpoint.resume import weights_folder
from megatron_rl.checkpoint.store import find_checkpoint
from megatron_rl.config import LossConfig, ModelConfig, ModelSettings, RunSpec
from megatron_rl.errors import InputError
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.codec import Codec
from megatron_rl.models.hub import find_folder
from megatron_rl.models.limits import LengthLimit
from megatron_rl.models.source import ModelSource
from megatron_rl.runtime.ranks import Node, Ranks

FLAGS = {TEACHER: "--opd-teacher-load", REFERENCE: "--ref-load"}


@dataclass(frozen=True)
class FrozenPlan:
    name: str  # As the flag gives it.
    origin: ModelOrigin
    limit: LengthLimit
    end_ids: tuple[int, ...]  # Both models' end tokens, if they end a turn differently.

    @property
    def source(self) -> ModelSource:
        return self.origin.source


def plan_frozen_models(
    spec: RunSpec, loss: LossConfig, codec: Codec, ranks: Ranks
) -> dict[str, FrozenPlan]:
    """Collective. Returns them by the column that each fills."""
    given = {TEACHER: loss.opd_teacher_load, REFERENCE: loss.ref_load}
    plans = {}
    for column, name in given.items() if spec.trains else ():
        try:
            if name:
                plans[column] = _plan(name, spec.policy, codec, ranks)
        except InputError as error:
            cause = str(error).removeprefix(f"--hf-checkpoint {name} ")
            raise type(error)(f"{FLAGS[column]} {name}: {cause}") from None
    return plans


def check_length(limits: Mapping[str, LengthLimit], tokens: float, mend: str) -> None:
    """`limits` are those of the models that score samples, each by its flag and name."""
    for model, limit in limits.items():
        if tokens > limit.tokens:
            raise InputError(
                f"{model} has a {limit.name} of {limit.tokens}, and would have to score "
                f"{tokens:,.0f} tokens; {mend}"
            )


def _plan(name: str, policy: ModelSettings, codec: Codec, ranks: Ranks) -> FrozenPlan:
    origin = find_model(name, policy.model, codec.source, ranks)
    source = origin.source
    theirs = codec if source is codec.source else Codec(source, apply_chat_template=False)
    check_vocabulary(theirs, codec)
    plan = FrozenPlan(name, origin, source.length_limit, _differing_ends(theirs, codec))
    if policy.model.train_backend == "hf":
        return plan
    architecture = Architecture.of(source)
    check_frozen_model(architecture, policy.layout)
    return replace(plan, limit=architecture.length_limit)


def find_model(name: str, model: ModelConfig, trained: ModelSource, ranks: Ranks) -> ModelOrigin:
    """It takes images as the trained model does, and its tower is frozen."""
    backend, kwargs = model.train_backend, model.processor_kwargs
    if not (Path(name).is_dir() and find_checkpoint(Path(name))):
        source = ModelSource(name, Node.among(ranks).once(lambda: find_folder(name)))
        return ModelOrigin(source.with_images(kwargs))
    folder = weights_folder(Path(name), None, ranks)
    is_ours = (folder / MANIFEST).exists()
    if (stored := Manifest.read(folder).backend if is_ours else "megatron") != backend:
        raise InputError(
            f"it is a checkpoint of --train-backend {stored}; write it as a Hugging Face folder "
            "with `megatron-rl export`"
        )
    # Megatron-LM's checkpoints have no config, so they must be of the model that is trained.
    if not is_ours:
        return ModelOrigin(trained.with_frozen_tower, folder)
    return ModelOrigin(ModelSource(folder / MODEL_FILES).with_images(kwargs), folder)


def check_vocabulary(theirs: Codec, ours: Codec, *, may_add: bool = False) -> None:
    """With `may_add`, theirs may have further tokens."""
    differing = set()
    if theirs.fingerprint != ours.fingerprint:
        given, needed = (set(codec.tokenizer.get_vocab().items()) for codec in (theirs, ours))
        differing = needed - given if may_add else needed ^ given
    if differing:
        token, number = min(differing, key=lambda pair: pair[::-1])
        raise InputError(
            f"its tokenizer differs from that of {ours.source.name}: only one of them has "
            f"{token!r} as token {number}. It scores the sampled ids, so they must mean the same"
        )
    if theirs.source.vocab_size < ours.source.vocab_size:
        raise InputError(
            f"its vocab_size of {theirs.source.vocab_size} is below the trained model's "
            f"{ours.source.vocab_size}, so it could not score every id that may be sampled"
        )


def _differing_ends(theirs: Codec, ours: Codec) -> tuple[int, ...]:
    """Returns nothing if the models agree, as one token may end an answer and another a call."""
    ends = [(codec.eos_ids, codec.tokenizer.eos_token_id) for codec in (theirs, ours)]
    both = theirs.eos_ids | ours.eos_ids if ends[0] != ends[1] else ()
    return tuple(sorted(token for token in both if 0 <= token < ours.source.vocab_size))
