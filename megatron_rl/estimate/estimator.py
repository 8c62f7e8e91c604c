"""The one estimate that `plan` and `train` both print."""

from dataclasses import dataclass

from megatron_rl.algorithms.columns import REFERENCE, TEACHER
from megatron_rl.config import Config, RunSpec
from megatron_rl.config.spec import Reference
from megatron_rl.estimate.hf_backend import HFRunMemory, PlainModel, PlainModels, reward_model_parts
from megatron_rl.estimate.lengths import Lengths
from megatron_rl.estimate.parts import Estimate, Hardware, Part, PartSizes, total
from megatron_rl.estimate.ranks import RunMemory
from megatron_rl.estimate.state import Models, number_bytes, trainer_state
from megatron_rl.estimate.vision import TowerMemory
from megatron_rl.estimate.workload import describe_workload, workload_of
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.vision.processor import Vision
from megatron_rl.ops.selector import WIDEST_GPU_HEAD
from megatron_rl.planning.plan import Plan

_PARTS = {TEACHER: Part.TEACHER, REFERENCE: Part.REFERENCE}


@dataclass(frozen=True)
class Estimator:
    """Reads the models' configs and the data once, and then estimates any settings quickly."""

    plan: Plan
    models: Models | PlainModels
    lengths: Lengths
    reward_model: PartSizes
    tower: TowerMemory

    @classmethod
    def of(cls, plan: Plan) -> "Estimator":
        config = plan.config
        reward_model: PartSizes = {}
        for task in config.by_task.values() if config.spec.generates else ():
            if name := task.reward.reward_model:  # Each task loads its own.
                parts = reward_model_parts(name, number_bytes(plan.spec.policy))
                reward_model = {part: reward_model.get(part, 0) + parts[part] for part in parts}
        lengths = Lengths.of(plan)
        tower = TowerMemory.of(_visions(plan), lengths, number_bytes(plan.spec.policy))
        return cls(plan, _models(plan), lengths, reward_model, tower)

    def estimate(self, config: Config, world_size: int, hardware: Hardware) -> Estimate:
        """`config` is the plan's, or one that differs from it in how the run is laid out."""
        work = workload_of(config, self.lengths, self.plan.limit)
        run = config.spec, world_size, hardware, work, self.reward_model, self.tower
        if isinstance(self.models, PlainModels):
            return HFRunMemory(self.models, *run).estimate()
        return RunMemory(self.models, *run).estimate()

    def least_bytes(self, spec: RunSpec, world_size: int) -> float:
        """Returns a bound below the peak that is far quicker to find: one stage's lasting state."""
        if isinstance(self.models, PlainModels):
            return 0
        return total(trainer_state(self.models, spec, world_size, 0))

    def assumptions(self) -> list[str]:
        images = [f"images of up to {self.lengths.image_tokens:,} tokens"] * any(self.tower)
        return [*describe_workload(self.plan.config, self.lengths, self.plan.limit), *images]

    def caveats(self, hardware: Hardware) -> list[str]:
        """Returns why this run's estimate is less sure than others."""
        if isinstance(self.models, PlainModels):
            return ["under --train-backend hf, the working memory is only a rough figure"]
        caveats = []
        if self.plan.spec.runs_vllm:
            caveats.append("vLLM's working memory and passes are taken to be those of our engine")
        if self.models.trained.experts and self.plan.config.layout.expert_model_parallel_size > 1:
            caveats.append("the estimate takes the routers to spread tokens evenly over the ranks")
        if not (hardware.is_cpu or self.plan.config.model.bf16):
            caveats.append("in fp32 a GPU has no FlashAttention, and long samples may take more")
        if self.models.trained.widest_head > WIDEST_GPU_HEAD and not hardware.is_cpu:
            caveats.append(
                f"heads wider than {WIDEST_GPU_HEAD} attend in torch, which is slower than "
                "estimated and copies keys as it decodes"
            )
        return caveats


def _visions(plan: Plan) -> set[Vision]:
    """Models that start from the same weights share a frozen tower."""
    sources = [plan.source, *(own.source.with_frozen_tower for own in plan.other_models.values())]
    if plan.spec.reference is Reference.COPY or plan.critic:
        sources.append(plan.source.with_frozen_tower)
    return set() if plan.codec.images.refusal else {own.vision for own in sources if own.vision}


def _models(plan: Plan) -> Models | PlainModels:
    adapter, critic = plan.adapter, plan.critic
    others = {_PARTS[column]: own.origin.source for column, own in plan.frozen.items()}
    if plan.config.model.train_backend == "megatron":
        frozen = {part: Architecture.of(source) for part, source in others.items()}
        own = critic and Architecture.of(critic.codec.source, as_critic=True)
        second = Models(own, critic.origin.adapter) if critic and own else None
        return Models(Architecture.of(plan.source), adapter, frozen, second)
    pairs = adapter.count_parameters() if adapter else 0
    plain = {part: PlainModel.of(source) for part, source in others.items()}
    values = None
    if critic:
        own_pairs = critic.origin.adapter.count_parameters() if critic.origin.adapter else 0
        values = PlainModels(PlainModel.of(critic.codec.source, "AutoModel"), own_pairs, {})
    return PlainModels(PlainModel.of(plan.source), pairs, plain, values)
