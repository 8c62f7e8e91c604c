"""All of a run's settings, a section for each group of flags in --help."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from megatron_rl.config.adapters import AdapterConfig
from megatron_rl.config.episodes import EpisodeConfig
from megatron_rl.config.generation import DataConfig, EvalConfig, RewardConfig, SamplingConfig
from megatron_rl.config.learning import BatchConfig, LossConfig, MixConfig, OptimizerSettings
from megatron_rl.config.model import LayoutConfig, ModelConfig, ModelSettings, PlacementConfig
from megatron_rl.config.settings import Section
from megatron_rl.config.storage import MonitoringConfig, ReplayConfig, SavingConfig
from megatron_rl.samples import SamplingParams


@dataclass(frozen=True)
class Origin:
    """How the settings were given. It changes how they are shown and stored, and nothing else."""

    notes: tuple[str, ...] = ()
    spellings: Mapping[str, str] = field(default_factory=dict)  # What was typed for a flag of ours.
    # The settings that had $VARIABLES, as they were written, and as they are stored.
    unexpanded: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    adapter: AdapterConfig = field(default_factory=AdapterConfig)
    layout: LayoutConfig = field(default_factory=LayoutConfig)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    batch: BatchConfig = field(default_factory=BatchConfig)
    data: DataConfig = field(default_factory=DataConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    episodes: EpisodeConfig = field(default_factory=EpisodeConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    mix: MixConfig = field(default_factory=MixConfig)
    placement: PlacementConfig = field(default_factory=PlacementConfig)
    evaluation: EvalConfig = field(default_factory=EvalConfig)
    saving: SavingConfig = field(default_factory=SavingConfig)
    monitoring: MonitoringConfig = field(default_factory=MonitoringConfig)
    replay: ReplayConfig = field(default_factory=ReplayConfig)
    # The flags of the table in peer_flags.py that were given, by field name.
    megatron: Mapping[str, Any] = field(default_factory=dict)
    origin: Origin = field(default_factory=Origin, compare=False)

    @property
    def is_supervised(self) -> bool:
        """Whether the run trains on demonstrations alone."""
        has_rollouts = self.data.prompt_data or self.replay.load_debug_rollout_data
        return bool(self.mix.expert_data and not has_rollouts)

    @property
    def needs_generator(self) -> bool:
        if self.is_supervised:
            return bool(self.evaluation.eval_prompt_data)
        return not self.replay.load_debug_rollout_data

    @property
    def can_be_saved(self) -> bool:
        """Without the offload, this optimizer's state is in Transformer Engine's own encoding."""
        is_encoded = "use_precision_aware_optimizer" in self.megatron
        return not is_encoded or "optimizer_cpu_offload" in self.megatron

    @property
    def generator_layout(self) -> LayoutConfig:
        return self.placement.generator_layout(self.layout)

    @property
    def trained_model(self) -> ModelSettings:
        return ModelSettings(self.model, self.layout, self.megatron)

    @property
    def train_sampling(self) -> SamplingParams:
        return SamplingParams(
            max_new_tokens=self.sampling.rollout_max_response_len,
            temperature=self.sampling.rl_default_temperature,
            top_p=self.sampling.rl_default_top_p,
            top_k=self.sampling.rl_default_top_k,
            stop=self.sampling.rollout_stop,
            seed=self.model.seed,
        )

    @property
    def eval_sampling(self) -> SamplingParams:
        own = self.evaluation
        given: dict[str, Any] = {
            "max_new_tokens": own.eval_max_response_len,
            "temperature": own.eval_temperature,
            "top_p": own.eval_top_p,
            "top_k": own.eval_top_k,
        }
        return replace(self.train_sampling, **{k: v for k, v in given.items() if v is not None})

    @property
    def sections(self) -> list[Section]:
        return [value for value in vars(self).values() if isinstance(value, Section)]

    def is_set(self, name: str) -> bool:
        """Returns whether a setting differs from its default."""
        owners = [section for section in self.sections if name in section.names()]
        return owners[0].is_set(name) if owners else name in self.megatron


SECTIONS: dict[str, Any] = {
    item.name: item.type for item in fields(Config) if item.name not in ("megatron", "origin")
}
