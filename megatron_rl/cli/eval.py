"""`megatron-rl eval`: train's flags, so that a run's config.yaml serves as it is."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_rl.cli.quiet import silence_libraries
from megatron_rl.config import Config
from megatron_rl.config.checks import check_for_evaluation
from megatron_rl.config.flags import read_flags
from megatron_rl.util.problems import Problems

if TYPE_CHECKING:
    from megatron_rl.checkpoint.manifest import AdapterBase

_USAGE = "%(prog)s {--hf-checkpoint NAME | --load DIR} --eval-prompt-data NAME PATH [FLAGS]"


def main(argv: Sequence[str]) -> int:
    problems = Problems()
    config = read_flags(argv, problems, "megatron-rl eval", _USAGE)
    silence_libraries()
    config, notes = check_for_evaluation(config, problems)
    problems.refuse(config.origin.spellings)
    _evaluate(config, notes)
    return 0


def _evaluate(config: Config, notes: Sequence[str]) -> None:
    from megatron_rl.backends.protocols import BASE
    from megatron_rl.checkpoint.manifest import RunState
    from megatron_rl.console import Console
    from megatron_rl.planning.identity import run_identity, with_commits
    from megatron_rl.planning.planner import make_evaluation_plan
    from megatron_rl.run.assembly import assemble
    from megatron_rl.run.scores import score_files, write_scores
    from megatron_rl.runtime.device import claim_device
    from megatron_rl.runtime.job import joined, world_size

    device, scores = claim_device(), score_files(config)
    config, step, base = _with_checkpoint(config)
    with joined(device, timedelta(minutes=config.layout.distributed_timeout_minutes)) as job:
        config, _ = with_commits(config, job.everyone)
        plan = make_evaluation_plan(config, world_size(), job)
        if base:
            base.check_model(run_identity(plan))
        console = Console(step, enabled=job.everyone.rank == 0)
        weights = config.model.pretrained_checkpoint or config.model.hf_checkpoint
        if adapter := config.adapter.lora_adapter_path:
            weights += f", with the adapter {adapter}"
        console.show_facts([("weights", weights), *plan.describe(), *(("note", n) for n in notes)])
        parts, state = assemble(plan, job), RunState(step=step, policy_version=step)
        if base and base.bf16 == plan.config.model.bf16:
            base.check(parts.fingerprints[BASE])
        elif base:
            console.note("the base is not checked against the run's, which had another precision")
        metrics = parts.held_out_loss.evaluate(state) if parts.held_out_loss else {}
        if evaluator := parts.evaluator:
            metrics |= evaluator.evaluate(state, list(evaluator.sets))
            for name, path in scores.items() if job.everyone.rank == 0 else ():
                write_scores(path, evaluator.sets[name], evaluator.latest[name].table)
            console.show_results(evaluator.first, evaluator.latest)
        console.show_facts((name, f"{value:.4f}") for name, value in metrics.items())
        console.show_facts(("scores", str(path)) for path in scores.values())


def _with_checkpoint(config: Config) -> tuple[Config, int, "AdapterBase | None"]:
    """A checkpoint of ours brings its own config, tokenizer and backend."""
    from megatron_rl.checkpoint.manifest import MODEL_FILES, AdapterBase, Manifest
    from megatron_rl.checkpoint.resume import Checkpoint
    from megatron_rl.checkpoint.store import find_checkpoint
    from megatron_rl.errors import InputError
    from megatron_rl.runtime.ranks import Ranks

    source = config.saving.load or config.saving.save
    if source is None:
        return config, 0, None
    folder = find_checkpoint(Path(source), config.saving.ckpt_step)
    if folder is None:
        raise InputError(f"{source} holds no checkpoint to evaluate")
    manifest = Manifest.read(folder)
    if manifest.has_adapter:
        given = config.adapter.lora_adapter_path
        if given not in (None, manifest.settings.get("lora-adapter-path")):
            raise InputError(
                f"{folder} has its own adapter; to evaluate --lora-adapter-path {given}, name "
                "its base with --hf-checkpoint, and leave out --load and --save"
            )
        base = AdapterBase.of(folder, Checkpoint.open(folder, Ranks()).manifest)
        template = folder / MODEL_FILES / "chat_template.jinja"
        own_template = str(template) if "chat-template" in manifest.settings else None
        config = _with_adapter(config, base, manifest.backend, own_template).changed(
            train_vision_tower=bool(manifest.settings.get("train-vision-tower"))
        )
        return config, manifest.run_state.step, base
    config = config.changed(
        hf_checkpoint=str(folder / MODEL_FILES),
        pretrained_checkpoint=str(folder),
        train_backend=manifest.backend,
    )
    return config, manifest.run_state.step, None


def _with_adapter(
    config: Config, base: "AdapterBase", backend: str, template: str | None
) -> Config:
    """The base is where the run found it, unless the flags say where it is now."""
    given = config.model
    return config.changed(
        hf_checkpoint=given.hf_checkpoint or base.hf_checkpoint,
        pretrained_checkpoint=given.pretrained_checkpoint or base.pretrained_checkpoint,
        train_backend=backend,
        transformer_impl="local",
        bf16=given.bf16 or (base.bf16 and not given.fp32),
        fp32=given.fp32 or not (base.bf16 or given.bf16),
        lora_adapter_path=str(base.adapter),
        chat_template=config.data.chat_template or template,
    )
