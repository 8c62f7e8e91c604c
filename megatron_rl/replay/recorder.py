"""Records a run's rollouts, with what it takes to interpret them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any

from megatron_rl import __version__
from megatron_rl.config import Config
from megatron_rl.files import fill_template
from megatron_rl.hub.codec import Codec
from megatron_rl.replay.recording import save_recording
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import Sample, SamplingParams


class Recorder:
    """Rank 0 writes; without a template, nobody does."""

    def __init__(self, config: Config, codec: Codec, world: Ranks) -> None:
        self._config = config
        self._codec = codec
        self._world = world
        self._template = config.replay.save_debug_rollout_data if world.rank == 0 else None

    def record_step(self, rollout_id: int, samples: Sequence[Sample]) -> None:
        if self._template:
            metadata = self._metadata(rollout_id, self._config.train_sampling)
            path = fill_template(self._template, rollout_id)
            save_recording(path, samples, rollout_id=rollout_id, metadata=metadata)

    def record_evaluation(self, step: int, sets: Mapping[str, Sequence[Sample]]) -> None:
        """All sets go in one file, so each sample's metadata names its set."""
        if not self._template:
            return
        samples: list[Sample] = []
        for name, members in sets.items():
            first_index, first_group = len(samples), samples[-1].group_index + 1 if samples else 0
            samples += [
                replace(
                    sample,
                    index=first_index + sample.index,
                    group_index=first_group + sample.group_index,
                    metadata={**sample.metadata, "eval_set": name},
                )
                for sample in members
            ]
        metadata = self._metadata(step, self._config.eval_sampling)
        path = fill_template(self._template, f"eval_{step}")
        save_recording(path, samples, rollout_id=step, metadata=metadata)

    def _metadata(self, policy_version: int, sampling: SamplingParams) -> dict[str, Any]:
        layout = self._config.layout
        settings = asdict(sampling) | {"stop": list(sampling.stop)}
        libraries = {name: version(name) for name in ("torch", "megatron-core", "transformers")}
        return {
            "policy_version": policy_version,
            "seed": settings.pop("seed"),
            "sampling": settings,
            "tokenizer_fingerprint": self._codec.fingerprint,
            "layout": {
                "world_size": self._world.size,
                "tensor_model_parallel_size": layout.tensor_model_parallel_size,
                "pipeline_model_parallel_size": layout.pipeline_model_parallel_size,
                "precision": "bf16" if self._config.model.bf16 else "fp32",
            },
            "versions": {"megatron_rl": __version__, **libraries},
        }
