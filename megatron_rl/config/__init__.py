"""A run's settings, and the flags that give them."""

from megatron_rl.config.critic import CriticConfig
from megatron_rl.config.episodes import EpisodeConfig
from megatron_rl.config.generation import (
    ARITHMETIC,
    DataConfig,
    EvalConfig,
    RewardConfig,
    SamplingConfig,
)
from megatron_rl.config.learning import BatchConfig, LossConfig, MixConfig, OptimizerSettings
from megatron_rl.config.model import (
    AdapterConfig,
    LayoutConfig,
    ModelConfig,
    ModelSettings,
    PlacementConfig,
)
from megatron_rl.config.sections import Config
from megatron_rl.config.spec import Mode, Reference, RunSpec
from megatron_rl.config.storage import MonitoringConfig, ReplayConfig, SavingConfig

__all__ = [
    "ARITHMETIC",
    "AdapterConfig",
    "BatchConfig",
    "Config",
    "CriticConfig",
    "DataConfig",
    "EpisodeConfig",
    "EvalConfig",
    "LayoutConfig",
    "LossConfig",
    "MixConfig",
    "Mode",
    "ModelConfig",
    "ModelSettings",
    "MonitoringConfig",
    "OptimizerSettings",
    "PlacementConfig",
    "Reference",
    "ReplayConfig",
    "RewardConfig",
    "RunSpec",
    "SamplingConfig",
    "SavingConfig",
]
