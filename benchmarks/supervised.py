"""Supervised steps beside TRL's SFTTrainer with packing, on the same rows of GSM8K."""

import argparse
import json
import tempfile
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from benchmarks.contenders import Report
from benchmarks.turns import Contender, take_turns
from benchmarks.workload import MODEL, Timing, Workload, native_dtype, spread, synchronised_time
from megatron_rl.cli.quiet import silence_libraries
from megatron_rl.config import OptimizerSettings
from megatron_rl.runtime.device import claim_device, current_device, describe

IGNORED = -100
Example = dict[str, list[int]]  # Its `input_ids` and its `labels`.


def read_examples(model: str, path: Path, count: int) -> list[Example]:
    """Tokenizes with transformers alone. The labels are the answer and the EOS that ends it."""
    from transformers import AutoTokenizer

    tokenizer, examples = AutoTokenizer.from_pretrained(model), []
    with path.open(encoding="utf-8") as file:
        for row in map(json.loads, islice(file, count)):
            question = [{"role": "user", "content": row["question"]}]
            prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True).input_ids
            answer = [
                *tokenizer.encode(row["answer"], add_special_tokens=False),
                tokenizer.eos_token_id,
            ]
            examples.append(
                {"input_ids": prompt + answer, "labels": [IGNORED] * len(prompt) + answer}
            )
    if len(examples) < count:
        raise SystemExit(f"{path} has {len(examples)} rows, and these settings need {count}")
    return examples


@torch.no_grad()
def plain_loss(model_name: str | Path, examples: Sequence[Example]) -> float:
    """Returns the mean NLL a token of the answers, with each row alone in the model."""
    from transformers import AutoModelForCausalLM

    device = current_device()
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=native_dtype()).to(device)
    losses = []
    for example in examples:
        answer = torch.tensor([t for t in example["labels"] if t != IGNORED], device=device)
        tokens = torch.tensor([example["input_ids"][:-1]], device=device)
        logits = model(tokens, logits_to_keep=len(answer), use_cache=False).logits[0]
        losses.append(cross_entropy(logits.float(), answer, reduction="none"))
    return float(torch.cat(losses).mean())


def run_ours(work: Workload, report: Report, folder: Path) -> None:
    """The product's own loop, which reads and tokenizes the rows itself."""
    from megatron_rl.config.flags import parse_flags
    from megatron_rl.models.export import write_export
    from megatron_rl.planning.planner import make_plan
    from megatron_rl.run.assembly import assemble
    from megatron_rl.run.loop import Loop
    from megatron_rl.runtime.job import joined

    class Reporter:
        def write(self, step: int, metrics: Any) -> None:
            if step == 1:
                (folder / "first_loss").write_text(str(metrics["actor/loss"]))
            if step == work.steps:
                write_export(folder / "model", parts.trainer.hf_tensors(), plan.codec)
            report(Timing(metrics["time/step"], peak_bytes=metrics["perf/peak_memory_gb"] * 2**30))

    device, rows = claim_device(), folder / "rows.jsonl"
    with work.gsm8k.open(encoding="utf-8") as file:
        rows.write_text("".join(islice(file, work.steps * work.prompts_per_step)), encoding="utf-8")
    flags = [f"--hf-checkpoint={work.model}", f"--expert-data={rows}", "--no-rollout-shuffle"]
    flags += [f"--global-batch-size={work.prompts_per_step}", "--num-epoch=1", f"--lr={work.lr}"]
    plan = make_plan(parse_flags(flags), 1)
    with joined(device, timedelta(hours=1)) as job:
        parts = assemble(plan, job)
        Loop(parts, plan.steps, job.everyone, log=Reporter().write).run()


def run_trl(work: Workload, report: Report, folder: Path, rows_a_pack: int) -> None:
    """TRL would pack across the whole data set, and so give a step other rows.

    Here each step's rows are packed apart, in its own form. A micro-batch is one pack, so none is
    padded. Its collator restarts the positions at each row, and transformers masks by those.
    """
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    class Clock(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            self.start = synchronised_time()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            self.seconds = synchronised_time() - self.start

        def on_log(self, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> None:
            if state.global_step == 1:
                (folder / "first_loss").write_text(str(logs["loss"]))
            if state.global_step == work.steps:
                trainer.save_model(folder / "model")
            report(Timing(self.seconds))

    examples = read_examples(work.model, work.gsm8k, work.steps * work.prompts_per_step)
    packs = []
    for first in range(0, len(examples), rows_a_pack):
        rows = examples[first : first + rows_a_pack]
        joined = {name: [token for row in rows for token in row[name]] for name in rows[0]}
        packs.append(joined | {"seq_lengths": [len(row["input_ids"]) for row in rows]})
    ours = OptimizerSettings()
    config = SFTConfig(
        output_dir=str(folder),
        model_init_kwargs={"dtype": torch.float32},  # The masters; any bf16 is by autocast.
        bf16=native_dtype() == torch.bfloat16,
        use_cpu=current_device().type == "cpu",
        gradient_checkpointing=False,  # TRL's default, on, is slower.
        packing=True,
        dataset_kwargs={"skip_prepare_dataset": True},
        train_sampling_strategy="sequential",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=work.prompts_per_step // rows_a_pack,
        max_steps=work.steps,
        learning_rate=work.lr,
        lr_scheduler_type="constant",
        weight_decay=ours.weight_decay,
        adam_beta1=ours.adam_beta1,
        adam_beta2=ours.adam_beta2,
        adam_epsilon=ours.adam_eps,
        max_grad_norm=ours.clip_grad,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = SFTTrainer(
        work.model, config, train_dataset=Dataset.from_list(packs), callbacks=[Clock()]
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()


def fastest_trl(
    work: Workload, scratch: Path, sizes: Sequence[int]
) -> tuple[Contender, Path, dict[int, float]]:
    """Returns the contender after two steps, its folder, and each size's time for the second."""
    best, tried = None, {}
    for size in sizes:
        (folder := scratch / f"trl_{size}").mkdir()
        candidate = Contender(partial(run_trl, folder=folder, rows_a_pack=size), work)
        tried[size] = candidate.step().step_seconds
        if size == min(tried, key=tried.get):
            best, candidate = candidate, best
        if candidate:
            candidate.stop()
    return best, scratch / f"trl_{min(tried, key=tried.get)}", tried


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("test", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=10, help="measured, after two that are not")
    parser.add_argument("--rows", type=int, default=16, help="in a step")
    parser.add_argument("--held-out-rows", type=int, default=64)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--trl-rows-a-pack", type=int, nargs="+", default=[2, 4, 8])
    args = parser.parse_args()
    if any(args.rows % size for size in args.trl_rows_a_pack):
        parser.error("each of --trl-rows-a-pack must divide --rows")
    silence_libraries()
    work = Workload(args.model, args.train, args.steps + 2, args.rows, lr=args.lr)
    trained = read_examples(work.model, args.train, work.steps * args.rows)
    held_out = read_examples(work.model, args.test, args.held_out_rows)
    tokens = sum(label != IGNORED for row in trained[2 * args.rows :] for label in row["labels"])
    before, first = (plain_loss(work.model, rows) for rows in (held_out, trained[: args.rows]))

    with tempfile.TemporaryDirectory() as scratch:
        trl, theirs, tried = fastest_trl(work, Path(scratch), args.trl_rows_a_pack)
        ours = Contender(partial(run_ours, folder=Path(scratch)), work)
        ours.step()  # Both are then at the same rows.
        take_turns([ours, trl], args.steps)
        folders = (Path(scratch), theirs)
        firsts = [float((folder / "first_loss").read_text()) for folder in folders]
        afters = [plain_loss(folder / "model", held_out) for folder in folders]

    times = [contender.measured("step_seconds") for contender in (ours, trl)]
    table = {
        f"First step's loss; {first:.4f} row by row": [f"{loss:.4f}" for loss in firsts],
        f"Loss on {len(held_out)} held-out rows": [f"{before:.4f} to {x:.4f}" for x in afters],
        "Seconds a step: median (range)": [spread(seconds, 2) for seconds in times],
        "Trained tokens a second": [f"{tokens / sum(seconds):,.0f}" for seconds in times],
        "Peak memory": [f"{contender.peak_gb:.1f} GB" for contender in (ours, trl)],
    }
    precision = str(native_dtype()).removeprefix("torch.")
    print(f"{work.steps} steps of {args.rows} rows on {describe(current_device())}, in {precision}")
    print("\n| | megatron_rl | TRL's SFTTrainer |\n|---|---|---|")
    for title, cells in table.items():
        print(f"| {title} | {' | '.join(cells)} |")
    trials = "; ".join(f"{size}: {seconds:.1f} s" for size, seconds in tried.items())
    print(f"\nGain: {median(times[1]) / median(times[0]):.2f}x. TRL by rows a pack: {trials}")


if __name__ == "__main__":
    main()
