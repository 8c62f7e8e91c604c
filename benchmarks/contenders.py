"""Each contender runs the workload's steps, and calls `report` after each."""

import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from benchmarks.workload import Timing, Workload, native_dtype, reward, synchronised_time
from megatron_rl.runtime.determinism import arithmetic
from megatron_rl.runtime.device import claim_device, current_device

Report = Callable[[Timing], None]


@contextmanager
def flags_of(work: Workload) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        prompts = Path(folder, "prompts.jsonl")
        rows = [json.dumps({"prompt": prompt, "label": "-"}) for prompt in work.conversations()]
        prompts.write_text("\n".join(rows), encoding="utf-8")
        yield [
            f"--hf-checkpoint={work.model}",
            f"--prompt-data={prompts}",
            f"--train-iters={work.steps}",
            f"--grpo-prompts-per-step={work.prompts_per_step}",
            f"--grpo-group-size={work.group_size}",
            f"--rollout-max-response-len={work.max_new_tokens}",
            f"--lr={work.lr}",
            *("--no-rollout-shuffle", "--rm-type=exact"),
        ]


def run_megatron_rl(
    work: Workload,
    report: Report,
    extra_flags: Sequence[str] = (),
    change_generator: Callable[[Any], None] = lambda generator: None,
) -> None:
    """The product's own loop, as `megatron-rl train` assembles it."""
    from megatron_rl.config.checks import checked
    from megatron_rl.config.flags import parse_flags
    from megatron_rl.planning.planner import make_plan
    from megatron_rl.rewards.scorer import Scorer, TaskRewards
    from megatron_rl.rewards.scores import Score
    from megatron_rl.rewards.suite import Reward
    from megatron_rl.run.assembly import assemble
    from megatron_rl.run.loop import Loop
    from megatron_rl.runtime.job import joined, world_size

    scored: list[Any] = []

    def alternating(groups: Any, _: Any) -> list[Score]:
        scored[:] = [record for group in groups for record in group]
        return [Score(reward(record.info.index)) for record in scored]

    class Reporter:
        def write(self, step: int, metrics: Any) -> None:
            names = ("time/step", "rollout/tokens_per_second", "time/rollout")
            lengths = tuple(len(record.response) for record in scored)
            prompts = sum(map(len, {tuple(record.prompt) for record in scored}))
            peak = metrics["perf/peak_memory_gb"] * 2**30
            training = metrics["time/train"], metrics.get("perf/mfu")
            timing = Timing(*(metrics[name] for name in names), lengths, prompts, peak, *training)
            report(replace(timing, metrics=metrics))

    device = claim_device()
    with flags_of(work) as flags:
        plan = make_plan(checked(parse_flags([*flags, *extra_flags]))[0], world_size())
    settings = arithmetic(is_deterministic=plan.config.model.deterministic_mode)
    with settings, joined(device, timedelta(hours=1)) as job:
        parts = assemble(plan, job)
        scorer = Scorer({"": TaskRewards([Reward("alternating", 1.0, alternating)])}, job.role)
        worker = replace(parts.source.worker, scorer=scorer)
        parts = replace(parts, source=replace(parts.source, worker=worker))
        change_generator(worker.actor.generator)
        Loop(parts, plan.steps, job.everyone, log=Reporter().write).run()


def run_trl(
    work: Workload,
    report: Report,
    micro_batch: int,
    tools: Sequence[Any] = (),
    turns: int = 1,
    peft_config: Any = None,
    rows: dict[str, list[Any]] | None = None,
    processor: Any = None,
    change_model: Callable[[Any], None] = lambda model: None,
) -> None:
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    lengths: list[int] = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            self.start = synchronised_time()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            report(Timing(step_seconds=synchronised_time() - self.start, lengths=tuple(lengths)))

    def alternating(completion_ids: list[list[int]], **_: Any) -> list[float]:
        lengths[:] = map(len, completion_ids)
        return [reward(place) for place in range(len(lengths))]

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            # Weights that train are fp32 masters under autocast. A frozen base needs no masters.
            model_init_kwargs={"dtype": native_dtype() if peft_config else torch.float32},
            bf16=native_dtype() == torch.bfloat16,
            use_cpu=current_device().type == "cpu",
            gradient_checkpointing=False,  # TRL's default, on, is slower.
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=work.samples_per_step // micro_batch,
            num_generations=work.group_size,
            max_completion_length=work.max_new_tokens,
            max_tool_calling_iterations=turns - 1 if tools else None,
            max_steps=work.steps,
            learning_rate=work.lr,
            temperature=1.0,
            beta=0.0,
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            model=work.model,
            reward_funcs=alternating,
            args=config,
            train_dataset=Dataset.from_dict(rows or {"prompt": work.conversations()}),
            processing_class=processor,
            callbacks=[Clock()],
            tools=list(tools) or None,
            peft_config=peft_config,
        )
        change_model(trainer.model)
        trainer.remove_callback(PrinterCallback)
        trainer.train()


def run_generate(work: Workload, report: Report) -> None:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(work.model, dtype=native_dtype())
    for _, _, timing in _generated(work, model.to(current_device())):
        report(timing)


def run_plain_loop(work: Workload, report: Report, micro_batch: int) -> None:
    """`generate` on a copy in the native precision, and a policy gradient under autocast."""
    from transformers import AutoModelForCausalLM

    device, dtype = current_device(), native_dtype()
    model, sampler = (
        AutoModelForCausalLM.from_pretrained(work.model, dtype=own).to(device)
        for own in (torch.float32, dtype)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=work.lr, fused=True)
    advantages = torch.tensor([reward(n) - 0.5 for n in range(work.samples_per_step)]).to(device)
    for tokens, mask, timing in _generated(work, sampler):
        start, kept = synchronised_time(), max(timing.lengths)
        parts = (tensor.split(micro_batch) for tensor in (tokens, mask, advantages))
        for ids, visible, advantage in zip(*parts, strict=True):
            with torch.autocast(device.type, enabled=dtype != torch.float32, dtype=torch.bfloat16):
                logits = model(ids[:, :-1], visible[:, :-1], logits_to_keep=kept).logits
            losses = cross_entropy(
                logits.flatten(0, 1).float(), ids[:, -kept:].flatten(), reduction="none"
            )
            weights = advantage[:, None] * visible[:, -kept:] / sum(timing.lengths)
            (losses * weights.flatten()).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        sampler.load_state_dict(model.state_dict())
        seconds = synchronised_time() - start
        report(
            replace(timing, train_seconds=seconds, step_seconds=timing.rollout_seconds + seconds)
        )


def _generated(work: Workload, model: Any) -> Iterator[tuple[Tensor, Tensor, Timing]]:
    """Yields each step's padded tokens, their attention mask, and the rollout's timing."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(work.model, padding_side="left")
    conversations, size = work.conversations(), work.prompts_per_step
    for step in range(work.steps):
        inputs = tokenizer.apply_chat_template(
            conversations[step * size : (step + 1) * size],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        ).to(model.device)
        start = synchronised_time()
        output = model.generate(
            **inputs,
            do_sample=True,
            temperature=1.0,
            top_k=0,
            top_p=1.0,
            num_return_sequences=work.group_size,
            max_new_tokens=work.max_new_tokens,
        )
        seconds = synchronised_time() - start
        ends = torch.tensor(model.generation_config.eos_token_id, device=model.device)
        is_end = torch.isin(output[:, inputs["input_ids"].shape[1] :], ends).int()
        sampled = is_end.cumsum(dim=1) - is_end == 0  # With the first EOS.
        prompt_mask = inputs["attention_mask"].repeat_interleave(work.group_size, dim=0)
        lengths = tuple(sampled.sum(dim=1).tolist())
        timing = Timing(None, sum(lengths) / seconds, seconds, lengths)
        yield output, torch.cat([prompt_mask, sampled], dim=1), timing
