"""Both injection gates' scores for harmless changes and for planted faults.

A baseline trains the quickstart's recipe in bf16 on one rank. Each harmless change is a whole run
that injects the baseline's recordings. Each fault is planted in the baseline after its last step.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from megatron_rl.cli.quiet import silence_libraries

RECIPE = Path(__file__).parents[1] / "launch" / "recipes" / "quickstart.yaml"
HARMLESS = {
    "Micro-batches of 4": (1, ["--micro-batch-size=4"]),
    "PP 2": (2, ["--pipeline-model-parallel-size=2"]),
    "DP 2": (2, []),
    "TP 3": (3, ["--tensor-model-parallel-size=3"]),
}
Score = tuple[str, float, float]


def harmless_scores(flags: list[str], template: str, folder: Path) -> Iterator[Score]:
    """The worst step's."""
    inject = [
        f"--ci-inject-rollout-data-path={template}",
        "--ci-inject-rollout-data-min-match-ratio=0",
    ]
    for name, (ranks, change) in HARMLESS.items():
        launcher = [
            "-m",
            "torch.distributed.run",
            "--rdzv-backend=loopback",
            f"--nproc-per-node={ranks}",
        ]
        train = ["-m", "megatron_rl", "train", *flags, *inject, *change, f"--save={folder / name}"]
        subprocess.run([sys.executable, *launcher, *train], check=True, stdout=subprocess.DEVNULL)
        lines = (folder / name / "metrics.jsonl").read_text().splitlines()
        steps = [json.loads(line) for line in lines]
        yield (
            name,
            min(step["ci/token_match/mean"] for step in steps),
            max(step["ci/logprob_diff"] for step in steps),
        )


def fault_scores(flags: list[str], template: str) -> Iterator[Score]:
    import torch

    from megatron_rl.checkpoint.manifest import RunState
    from megatron_rl.config import ReplayConfig
    from megatron_rl.config.flags import parse_flags
    from megatron_rl.metrics.performance import Stopwatch
    from megatron_rl.planning.planner import make_plan
    from megatron_rl.rollout.injection import InjectedRollouts
    from megatron_rl.rollout.recordings import Recordings
    from megatron_rl.run.assembly import assemble
    from megatron_rl.run.loop import Loop
    from megatron_rl.runtime.device import claim_device
    from megatron_rl.runtime.job import joined

    device = claim_device()
    plan = make_plan(parse_flags([*flags, f"--save-debug-rollout-data={template}"]), world_size=1)
    with joined(device, timedelta(minutes=10)) as job:
        parts, progress = assemble(plan, job), RunState()
        model = parts.trainer.model

        def weights_after(steps: int) -> dict[str, torch.Tensor]:
            Loop(parts, steps, job.everyone, state=progress).run()
            return {name: value.detach().clone() for name, value in model.named_parameters()}

        initial, stale, current = map(weights_after, (0, plan.steps - 2, plan.steps - 1))
        state = replace(progress)
        weights_after(plan.steps)  # Records the rollout of `current`.

        def score(name: str, changed: dict[str, torch.Tensor], temperature: float = 1.0) -> Score:
            model.load_state_dict(current | changed, strict=False)
            worker = parts.source.worker
            task = worker.tasks[""]
            task = replace(task, sampling=replace(task.sampling, temperature=temperature))
            fresh = replace(parts.source, worker=replace(worker, tasks={"": task}))
            gates = ReplayConfig(ci_inject_rollout_data_min_match_ratio=-1)
            source = InjectedRollouts(
                fresh, Recordings(template, "", id, job.everyone), gates, note=id
            )
            metrics = source.collect(
                replace(state), Stopwatch("sync_weight", "rollout", "reward")
            ).metrics
            return name, metrics["ci/token_match/mean"], metrics["ci/logprob_diff"]

        fc1, embedding = (
            "decoder.layers.15.mlp.linear_fc1.weight",
            "embedding.word_embeddings.weight",
        )
        yield score("No change", {})
        yield score("All weights one step stale", stale)
        yield score("One MLP matrix never written (zeros)", {fc1: torch.zeros_like(current[fc1])})
        yield score(
            "Gate and up swapped in one layer", {fc1: current[fc1].roll(len(current[fc1]) // 2, 0)}
        )
        for temperature in (0.7, 0.9):
            yield score(f"Temperature {temperature} for 1", {}, temperature)
        for name, key in (("One MLP matrix", fc1), ("The embedding", embedding)):
            yield score(f"{name} left at its initial value", {key: initial[key]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    steps = parser.parse_args().steps
    silence_libraries()
    with tempfile.TemporaryDirectory() as name:
        folder, template = Path(name), f"{name}/{{rollout_id}}.parquet"
        lines = RECIPE.read_text().partition("eval-prompt-data")[0]
        (folder / "recipe.yaml").write_text(lines)
        flags = [f"--config={folder / 'recipe.yaml'}", "--bf16", f"--train-iters={steps}"]
        flags.append("--pipeline-model-parallel-size=1")
        print("| Change | Token match | Log-prob difference |\n|---|---|---|")
        for scores in (fault_scores(flags, template), harmless_scores(flags, template, folder)):
            for change, match, difference in scores:
                print(f"| {change} | {match:.2f} | {difference:.2g} |", flush=True)


if __name__ == "__main__":
    main()
