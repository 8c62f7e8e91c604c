"""What a run does, and which models it holds. `Config.spec` resolves it from the settings."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from megatron_rl.config.critic import CriticConfig
from megatron_rl.config.generation import SamplingConfig
from megatron_rl.config.learning import BatchConfig, LossConfig, MixConfig, OptimizerSettings
from megatron_rl.config.model import ModelSettings, PlacementConfig
from megatron_rl.config.storage import SavingConfig
from megatron_rl.config.vllm import RolloutBackendConfig
from megatron_rl.samples import SamplingParams


class Mode(Enum):
    RL = auto()
    SUPERVISED = auto()  # It trains on demonstrations alone, and generates only to evaluate.
    REPLAY = auto()  # It trains on recorded rollouts.
    ROLLOUT_ONLY = auto()  # It trains nothing: --debug-rollout-only, or an evaluation.


class Reference(Enum):
    """Where the KL reference's weights come from."""

    COPY = auto()  # A second copy of the weights that the policy starts from.
    BASE = auto()  # The policy with its new adapter switched off.
    STARTING_ADAPTER = auto()  # The policy's base, with a copy of the adapter that was given.
    SEPARATE = auto()  # The model that --ref-load names.


class TopTokens(NamedTuple):
    """Asks the sampler to list, at each place, the likeliest tokens that it could have drawn."""

    most: int
    with_log_probs: bool


@dataclass(frozen=True, kw_only=True)
class TrainedRole(ModelSettings):
    optimizer: OptimizerSettings
    batch: BatchConfig


@dataclass(frozen=True, kw_only=True)
class GeneratorRole(ModelSettings):
    sampling: SamplingConfig
    backend: RolloutBackendConfig


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    """The backends build their actors from this, the loop runs it, and the estimate sizes it.

    A run that does not train loads no reference, no teacher and no critic.
    """

    mode: Mode
    trains: bool
    generates: bool
    policy: TrainedRole
    generator: GeneratorRole
    critic: TrainedRole | None
    reference: Reference | None
    sampling: SamplingParams  # Of the rollouts that are trained on, with the longest of the limits.
    response_limits: Mapping[str, int]  # By task.
    loss: LossConfig
    ppo: CriticConfig
    mix: MixConfig
    saving: SavingConfig
    placement: PlacementConfig
    offloads_frozen_models: bool
    replays_routes: bool
    top_tokens: TopTokens | None

    @property
    def runs_vllm(self) -> bool:
        return self.generates and self.generator.backend.is_vllm

    @property
    def is_colocated(self) -> bool:
        """Whether the ranks that generate also train."""
        return self.trains and not self.placement.rollout_num_gpus

    @property
    def has_frozen_weights(self) -> bool:
        """Whether a teacher or the reference has a whole model's weights of its own."""
        has_reference = self.reference in (Reference.COPY, Reference.SEPARATE)
        return has_reference or bool(self.loss.opd_teacher_load)

    @property
    def reference_shares_base(self) -> bool:
        return self.reference in (Reference.BASE, Reference.STARTING_ADAPTER)

    @property
    def separate_model(self) -> ModelSettings:
        """How a teacher or a separate reference is built, on the policy's ranks."""
        return replace(self.policy, layout=self.policy.layout.for_other_model())

    @property
    def of_critic(self) -> "RunSpec":
        """The run as the critic's trainer sees it. The recorded routes are the policy's."""
        assert self.critic
        return replace(self, policy=self.critic, reference=None, replays_routes=False)

    def policy_steps(self, steps: int) -> int:
        """Returns how many of a run's steps the policy's schedule spans."""
        return max(steps - self.ppo.num_critic_only_steps, 1)

    def training_ranks(self, world_size: int) -> int:
        return world_size - (self.placement.rollout_num_gpus or 0)

    def generating_ranks(self, world_size: int) -> int:
        return self.placement.rollout_num_gpus or world_size
