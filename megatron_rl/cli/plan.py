"""Everything about a run that can be settled, or refused, before the weights load."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path

from megatron_rl.algorithms.mix import expert_count
from megatron_rl.backends.megatron.architecture import Architecture
from megatron_rl.backends.megatron.layout import check_layout
from megatron_rl.backends.megatron.libraries import choose_transformer_impl
from megatron_rl.config import Config
from megatron_rl.data.experts import load_experts
from megatron_rl.data.prompts import PromptSet, load_prompts
from megatron_rl.errors import InputError
from megatron_rl.files import check_writable, fill_template
from megatron_rl.hub.codec import Codec
from megatron_rl.hub.export import check_export_folder
from megatron_rl.hub.source import ModelSource
from megatron_rl.replay.injection import require_log_probs
from megatron_rl.replay.provenance import differing_settings, provenance
from megatron_rl.replay.store import Recordings
from megatron_rl.rewards.graders import GRADERS, Grader
from megatron_rl.runtime.device import has_native_bf16
from megatron_rl.samples import Sample
from megatron_rl.text import counted, excerpt


@dataclass(frozen=True)
class Plan:
    config: Config
    source: ModelSource
    codec: Codec
    steps: int
    # A replay has recordings, and none of the other three.
    recordings: Recordings | None = None
    grader: Grader | None = None
    prompts: PromptSet | None = None
    eval_sets: dict[str, PromptSet] = field(default_factory=dict)
    experts: list[Sample] = field(default_factory=list)

    def longest_requests(self) -> Iterator[tuple[int, int]]:
        """The longest prompt and the longest response of each set, in tokens."""
        if self.prompts:
            yield self.prompts.longest, self.config.train_sampling.max_new_tokens
        for held_out in self.eval_sets.values():
            yield held_out.longest, self.config.eval_sampling.max_new_tokens

    def describe(self) -> Iterator[tuple[str, str]]:
        batch = self.config.batch
        if self.experts:
            rows = f"{counted(len(self.experts), 'row')} from {self.config.mix.expert_data}"
            count = expert_count(batch.samples_per_step, self.config.mix.expert_data_ratio)
            yield "experts", rows + (f", {count} a step" if self.prompts else "")
        if self.recordings:
            yield "replay", f"{self.recordings.flag} {self.recordings.template}"
        if not (self.prompts and self.grader):
            yield "steps", f"{self.steps:,}, of one recording each"
            return
        yield "prompts", self.prompts.description
        yield "example", excerpt(self.codec.render(self.prompts.prompts[0].prompt), 400)
        for name, held_out in self.eval_sets.items():
            yield f"eval {name}", held_out.description
        yield (
            "steps",
            f"{self.steps:,}, of {counted(batch.grpo_prompts_per_step, 'prompt')} x "
            f"{counted(batch.grpo_group_size, 'sample')}, with the {self.grader.name} reward",
        )


def make_plan(config: Config, world_size: int) -> Plan:
    source = ModelSource(config.model.hf_checkpoint)
    architecture = Architecture.of(source)
    architecture.check_flags(config.megatron)
    check_layout(architecture, config.layout, world_size)
    config = _with_hardware_choices(config)

    codec = Codec(
        source,
        apply_chat_template=config.data.apply_chat_template,
        template_kwargs=config.data.apply_chat_template_kwargs,
    )
    plan = Plan(config, source, codec, config.batch.train_iters or 0)
    if not config.replay.load_debug_rollout_data:
        plan = _with_prompts(plan)
    if path := config.mix.expert_data:
        experts = load_experts(path, config.data, codec, architecture.check_length)
        plan = replace(plan, experts=experts)
    for prompt_tokens, response_tokens in plan.longest_requests():
        architecture.check_length(prompt_tokens, response_tokens)
    _check_schedule(config, plan.steps)
    _check_outputs(plan)
    return _with_recordings(plan, architecture)


def _with_prompts(plan: Plan) -> Plan:
    config, codec = plan.config, plan.codec
    grader = GRADERS[config.reward.rm_type or ""]
    prompts = load_prompts(config.data.prompt_data, config.data, codec, grader.read_label)
    eval_sets = {
        name: load_prompts([path], config.data, codec, grader.read_label, held_out=True)
        for name, path in config.evaluation.eval_prompt_data
    }
    steps = _count_steps(config, len(prompts.prompts))
    return replace(plan, grader=grader, prompts=prompts, eval_sets=eval_sets, steps=steps)


def _with_recordings(plan: Plan, architecture: Architecture) -> Plan:
    """All must be there, and the first is read."""
    replay = plan.config.replay

    def check_sample(sample: Sample) -> None:
        plan.source.check_tokens(sample.prompt_tokens, "its prompt")
        if sample.response_tokens:
            plan.source.check_tokens(sample.response_tokens, "its response")
        architecture.check_length(len(sample.prompt_tokens), len(sample.response_tokens))
        if replay.ci_inject_rollout_data_max_logprob_diff is not None:
            require_log_probs(sample)

    if replay.load_debug_rollout_data:
        template, flag = replay.load_debug_rollout_data, "--load-debug-rollout-data"
    elif replay.ci_inject_rollout_data_path:
        template, flag = replay.ci_inject_rollout_data_path, "--ci-inject-rollout-data-path"
    else:
        return plan
    first = replay.ci_inject_rollout_data_start_rollout_id
    if first >= plan.steps:
        raise InputError(
            f"--ci-inject-rollout-data-start-rollout-id {first} would inject nothing: "
            f"this run's last id is {plan.steps - 1}"
        )
    recordings = Recordings(template, flag, check_sample)
    recordings.check_present(range(first, plan.steps))
    _, metadata = recordings.load(first)
    if replay.load_debug_rollout_data:
        ours = provenance(plan.config, plan.codec, 1, plan.config.train_sampling)
        for name, difference in differing_settings(ours, metadata).items():
            if name in ("temperature", "tokenizer_fingerprint"):
                raise InputError(
                    f"{flag}: this run has {difference} in the recording, so its log-probs would "
                    "be of another distribution; use the recording's"
                )
    return replace(plan, recordings=recordings)


def _with_hardware_choices(config: Config) -> Config:
    bf16 = config.model.bf16 or (not config.model.fp32 and has_native_bf16())
    if "grad_reduce_in_bf16" in config.megatron and not bf16:
        raise InputError("--grad-reduce-in-bf16 needs --bf16")
    impl = choose_transformer_impl(config)
    model = replace(config.model, bf16=bf16, fp32=not bf16, transformer_impl=impl)
    return replace(config, model=model)


def _count_steps(config: Config, rows: int) -> int:
    batch = config.batch
    if batch.train_iters:
        return batch.train_iters
    return math.ceil(Fraction(str(batch.num_epoch)) * rows / batch.grpo_prompts_per_step)


def _check_schedule(config: Config, steps: int) -> None:
    optimizer = config.optimizer
    decay_steps = optimizer.lr_decay_iters or steps
    if optimizer.lr_decay_style != "constant" and optimizer.lr_warmup_iters >= decay_steps:
        raise InputError(
            f"--lr-warmup-iters {optimizer.lr_warmup_iters} must be below the {decay_steps} steps "
            "of the decay; lower it or raise --lr-decay-iters"
        )


def _check_outputs(plan: Plan) -> None:
    saving = plan.config.saving
    if saving.save:
        check_writable(Path(saving.save), "--save")
    if saving.tensorboard_dir:
        check_writable(Path(saving.tensorboard_dir), "--tensorboard-dir")
    if saving.save_hf:
        check_export_folder(fill_template(saving.save_hf, plan.steps - 1), "--save-hf")
    if template := plan.config.replay.save_debug_rollout_data:
        check_writable(fill_template(template, 0).parent, "--save-debug-rollout-data")
