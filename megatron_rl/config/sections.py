"""All of a run's settings, a section for each group of flags in --help."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from megatron_rl.config.critic import CriticConfig
from megatron_rl.config.episodes import EpisodeConfig
from megatron_rl.config.generation import DataConfig, EvalConfig, RewardConfig, SamplingConfig
from megatron_rl.config.learning import BatchConfig, LossConfig, MixConfig, OptimizerSettings
from megatron_rl.config.model import AdapterConfig, LayoutConfig, ModelConfig, PlacementConfig
from megatron_rl.config.peer_flags import PASS_THROUGH
from megatron_rl.config.settings import Flag, Section
from megatron_rl.config.spec import GeneratorRole, Mode, Reference, RunSpec, TopTokens, TrainedRole
from megatron_rl.config.storage import MonitoringConfig, ReplayConfig, SavingConfig
from megatron_rl.config.tasks import TASK_SETTINGS, UNNAMED, TaskSettings, of_task
from megatron_rl.config.vllm import RolloutBackendConfig
from megatron_rl.samples import SamplingParams

_LISTED_FOR_REPLAY = 64  # Where the sampler keeps more, a floor on the logits stands for the rest.


@dataclass(frozen=True)
class SettingsOrigin:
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
    backend: RolloutBackendConfig = field(default_factory=RolloutBackendConfig)
    episodes: EpisodeConfig = field(default_factory=EpisodeConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)
    mix: MixConfig = field(default_factory=MixConfig)
    placement: PlacementConfig = field(default_factory=PlacementConfig)
    evaluation: EvalConfig = field(default_factory=EvalConfig)
    saving: SavingConfig = field(default_factory=SavingConfig)
    monitoring: MonitoringConfig = field(default_factory=MonitoringConfig)
    replay: ReplayConfig = field(default_factory=ReplayConfig)
    # The flags of the table in peer_flags.py that were given, by field name.
    megatron: Mapping[str, Any] = field(default_factory=dict)
    tasks: Mapping[str, TaskSettings] = field(default_factory=dict)
    origin: SettingsOrigin = field(default_factory=SettingsOrigin, compare=False)

    @cached_property
    def spec(self) -> RunSpec:
        mode, trains = self._mode(), not self.replay.debug_rollout_only
        evaluates = bool(self.paths("eval_prompt_data"))
        limits = {name: own.sampling.rollout_max_response_len for name, own in self.by_task.items()}
        generator_layout = self.placement.generator_layout(self.layout)
        return RunSpec(
            mode=mode,
            trains=trains,
            generates=evaluates if mode is Mode.SUPERVISED else mode is not Mode.REPLAY,
            policy=TrainedRole(
                self.model, self.layout, self.megatron, optimizer=self.optimizer, batch=self.batch
            ),
            generator=GeneratorRole(
                self.model,
                generator_layout,
                self.megatron,
                sampling=self.sampling,
                backend=self.backend,
            ),
            critic=self._critic_role() if trains and self.loss.has_critic else None,
            reference=self._reference(),
            sampling=replace(self.train_sampling, max_new_tokens=max(limits.values())),
            response_limits=limits,
            loss=self.loss,
            ppo=self.critic,
            mix=self.mix,
            saving=self.saving,
            placement=self.placement,
            offloads_frozen_models=bool(self.loss.offload_frozen_models),
            replays_routes=self.loss.use_rollout_routing_replay,
            top_tokens=self.top_tokens,
        )

    @property
    def by_task(self) -> dict[str, "Config"]:
        """Each task's settings, as those of a run that has only that task."""
        return self._named_tasks or {UNNAMED: self}

    @cached_property
    def _named_tasks(self) -> dict[str, "Config"]:
        return {name: self._of_task(task) for name, task in self.tasks.items()}

    def _of_task(self, task: TaskSettings) -> "Config":
        """A top-level setting that the task has no use for, such as --max-turns, passes it by."""
        written = {k: v for k, v in self.origin.unexpanded.items() if k not in task.own}
        origin = replace(self.origin, unexpanded=written | dict(task.unexpanded))
        config, unused = replace(self, tasks={}, origin=origin).changed(**task.own), set[str]()
        for section in (config.data, config.episodes, config.reward, config.evaluation):
            unused |= {name for name, (is_met, _) in section.requirements().items() if not is_met}
            unused |= section.idle().keys()
        unused = unused.intersection(TASK_SETTINGS) - task.own.keys()
        return config.changed(**{name: default_of(name) for name in unused})

    def changed_by_task(self, changes: Mapping[str, Mapping[str, Any]]) -> "Config":
        """Takes settings for each task, by its name."""
        if not self.tasks:
            return self.changed(**changes[UNNAMED])
        tasks = {}
        for name, task in self.tasks.items():
            new = {k: v for k, v in changes[name].items() if v != self.by_task[name].get(k)}
            tasks[name] = replace(task, own={**task.own, **new})
        return replace(self, tasks=tasks)

    @property
    def has_stale_tokens(self) -> bool:
        """Whether a token can be older than the trainer's weights."""
        return self.placement.is_off_policy or self.batch.partial_rollout

    @property
    def needs_correction(self) -> bool:
        """Whether a trained token can come from other weights, or from other arithmetic."""
        is_from_vllm = self.backend.is_vllm and self.spec.mode is not Mode.SUPERVISED
        return self.has_stale_tokens or is_from_vllm

    @property
    def top_tokens(self) -> TopTokens | None:
        """What the sampler has to list for the loss, if anything."""
        loss, sampling = self.loss, self.train_sampling
        centres = loss.use_score_centering
        replays = sampling.truncates and loss.rollout_sampling_replay is not False
        if not (centres or replays) or self._mode() is Mode.SUPERVISED:
            return None
        count = loss.score_centering_top_k if centres else _LISTED_FOR_REPLAY
        return TopTokens(min(count, sampling.top_k) if sampling.top_k > 0 else count, centres)

    @property
    def least_staleness(self) -> int:
        """The lowest bound under which all of a pool's groups can be trained on."""
        return self.placement.most_steps_behind + self.batch.steps_in_pool - 1

    @property
    def can_be_saved(self) -> bool:
        """Without the offload, this optimizer's state is in Transformer Engine's own encoding."""
        is_encoded = "use_precision_aware_optimizer" in self.megatron
        return not is_encoded or "optimizer_cpu_offload" in self.megatron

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
        return [getattr(self, name) for name in SECTIONS]

    def is_set(self, name: str) -> bool:
        """Returns whether a setting differs from its default."""
        owner = _SECTION_OF.get(name)
        return getattr(self, owner).is_set(name) if owner else name in self.megatron

    def get(self, name: str) -> Any:
        """Returns a setting, whichever section has it."""
        return getattr(getattr(self, _SECTION_OF[name]), name)

    def paths(self, name: str) -> list[str]:
        """Returns those that a setting gives: none, one, several, or one for each named set."""
        if self.tasks and name in TASK_SETTINGS:
            return list(dict.fromkeys(p for own in self.by_task.values() for p in own.paths(name)))
        value = self.get(name) or ()
        entries = value if isinstance(value, tuple) else [value]
        return [entry if isinstance(entry, str) else entry[-1] for entry in entries]

    def changed(self, **settings: Any) -> "Config":
        """Returns a copy with these settings, each of a section or passed through to Megatron."""
        megatron, sections = dict(self.megatron), dict[str, Any]()
        for name, value in settings.items():
            if name in PASS_THROUGH:
                megatron[name] = value
            else:
                owner = _SECTION_OF[name]
                section = sections.get(owner, getattr(self, owner))
                sections[owner] = replace(section, **{name: value})
        return replace(self, **sections, megatron=megatron)

    def _mode(self) -> Mode:
        if self.replay.load_debug_rollout_data:
            return Mode.REPLAY
        if self.mix.expert_data and not self.paths("prompt_data"):
            return Mode.SUPERVISED
        return Mode.ROLLOUT_ONLY if self.replay.debug_rollout_only else Mode.RL

    def _critic_role(self) -> TrainedRole:
        layout = self.layout.for_other_critic() if self.critic.critic_load else self.layout
        optimizer = self.critic.optimizer(self.optimizer)
        return TrainedRole(self.model, layout, self.megatron, optimizer=optimizer, batch=self.batch)

    def _reference(self) -> Reference | None:
        if self.loss.ref_load:
            return Reference.SEPARATE
        if not (self.loss.grpo_kl_beta or self.critic.kl_coef):
            return None
        if self.adapter.lora_adapter_path:
            return Reference.STARTING_ADAPTER
        return Reference.BASE if self.adapter.is_on else Reference.COPY


SECTIONS: dict[str, Any] = {
    item.name: item.type
    for item in fields(Config)
    if item.name not in ("megatron", "tasks", "origin")
}
OWN_FLAGS: dict[str, Flag] = {
    item.name: item.metadata["flag"] for kind in SECTIONS.values() for item in fields(kind)
}
_SECTION_OF = {item.name: name for name, kind in SECTIONS.items() for item in fields(kind)}


def default_of(name: str) -> Any:
    return getattr(SECTIONS[_SECTION_OF[name]], name)


def in_any_task(config: Config, find: Callable[[Config], Iterable[str]]) -> list[str]:
    """Returns the problems or notes of each task. One that not all of them have names its task."""
    found = {name: list(find(own)) for name, own in config.by_task.items()}
    named = (
        text if all(text in others for others in found.values()) else of_task(name, text)
        for name, own in found.items()
        for text in own
    )
    return list(dict.fromkeys(named))
