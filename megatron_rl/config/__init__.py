"""A run's settings, and the flags that give them."""

from megatron_rl.config.sections import (
    ARITHMETIC,
    BatchConfig,
    Config,
    DataConfig,
    EvalConfig,
    LayoutConfig,
    LossConfig,
    MixConfig,
    ModelConfig,
    OptimizerSettings,
    PlacementConfig,
    ReplayConfig,
    RewardConfig,
    SamplingConfig,
    SavingConfig,
)

__all__ = [
    "ARITHMETIC",
    "BatchConfig",
    "Config",
    "DataConfig",
    "EvalConfig",
    "LayoutConfig",
    "LossConfig",
    "MixConfig",
    "ModelConfig",
    "OptimizerSettings",
    "PlacementConfig",
    "ReplayConfig",
    "RewardConfig",
    "SamplingConfig",
    "SavingConfig",
]
