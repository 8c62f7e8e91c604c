"""A training run from start to end: what comes before the loop, and after it."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path

from megatron_rl.backends import protocols
from megatron_rl.batch.advantages import Advantages
from megatron_rl.batch.share import SampleShare
from megatron_rl.checkpoint.manifest import INITIAL_WEIGHTS, RunState
from megatron_rl.checkpoint.resume import Checkpoint, checkpoint_to_resume
from megatron_rl.checkpoint.stateful import Stateful
from megatron_rl.checkpoint.store import TRAIL_MARK, Store
from megatron_rl.config import BatchConfig, Config, OptimizerSettings
from megatron_rl.config.flags import to_settings
from megatron_rl.config.tasks import UNNAMED
from megatron_rl.console import Console
from megatron_rl.errors import InputError
from megatron_rl.planning.frozen_models import FLAGS
from megatron_rl.planning.identity import run_identity, with_commits
from megatron_rl.planning.plan import Plan
from megatron_rl.planning.planner import make_plan
from megatron_rl.rollout.shown_samples import ShownSamples
from megatron_rl.run.assembly import assemble
from megatron_rl.run.facts import describe_end, describe_resume, describe_start
from megatron_rl.run.logs import Logs
from megatron_rl.run.loop import Loop
from megatron_rl.run.outputs import Exporter, spare_saver, take_over_outputs, with_default_export
from megatron_rl.run.performance import Profiler
from megatron_rl.run.result import TrainResult
from megatron_rl.run.saver import CRITIC, ROLLOUTS, TRAINER, CriticState, Saver, TrainerState
from megatron_rl.run.status import Status
from megatron_rl.runtime.determinism import arithmetic, naming_the_flag
from megatron_rl.runtime.device import claim_device
from megatron_rl.runtime.job import joined, world_size
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.runtime.rescue import Rescue
from megatron_rl.runtime.signals import EarlyExit
from megatron_rl.util.user_code import hangs_limited


def train(
    config: Config, notes: Sequence[str], early_exit: EarlyExit, *, returns_to_caller: bool = False
) -> TrainResult:
    """With `returns_to_caller`, a failure that all ranks share is raised, and ends no process."""
    device = claim_device()
    store = Store(Path(config.saving.save)) if config.saving.save else None
    timeout = timedelta(minutes=config.layout.distributed_timeout_minutes)
    rollout_ranks = config.placement.rollout_num_gpus or 0
    status = Status(store)
    with (
        status.recording_failures(),
        arithmetic(is_deterministic=config.model.deterministic_mode),
        joined(device, timeout, rollout_ranks, raises=returns_to_caller) as job,
        naming_the_flag(),
        ExitStack() as cleanup,
    ):
        config, commits = with_commits(config, job.everyone)
        plan = make_plan(config, world_size(), job)
        config, world, notes = plan.config, job.everyone, list(notes)
        if store and world.rank == 0:
            cleanup.enter_context(store.locked(notes.append))
        world.barrier()
        identity = run_identity(plan) | commits
        checkpoint = checkpoint_to_resume(config.saving, world)
        if checkpoint and config.saving.reset_data_position:
            checkpoint = checkpoint.on_new_data(identity, config.saving.save)
        if checkpoint:
            _check_resume(checkpoint, config, plan.steps)
            checkpoint.check_identity(identity, to_settings(config), notes.append)
            _check_decay(checkpoint, plan)
        console = cleanup.enter_context(closing(Console(plan.steps, enabled=world.rank == 0)))
        console.show_facts(
            [*describe_start(plan, world.size, device), *(("note", note) for note in notes)]
        )

        state = checkpoint.manifest.run_state if checkpoint else RunState()
        if plan.critic:
            plan = replace(plan, critic=plan.critic.from_step(state.step - state.critic_steps))
        starts_to_learn = plan.spec.trains and not checkpoint
        parts = assemble(plan, job, console.note, starts_to_learn=starts_to_learn)
        cleanup.callback(parts.source.close)
        stateful: dict[str, Stateful] = {ROLLOUTS: parts.source}
        if parts.trainer:
            base = parts.fingerprints.get(protocols.BASE)  # An adapter's has been read already.
            identity[INITIAL_WEIGHTS] = base or parts.trainer.weights_fingerprint()
            identity |= {f"the weights of {FLAGS[n]}": parts.fingerprints[n] for n in plan.frozen}
            stateful[TRAINER] = TrainerState(parts.trainer, plan.codec, plan.adapter)
        if parts.critic and plan.critic:
            identity["the critic's initial weights"] = parts.fingerprints[protocols.CRITIC]
            stateful[CRITIC] = CriticState(parts.critic.trainer, plan.critic.codec)
        if checkpoint:
            # The notes are out already.
            checkpoint.check_identity(identity, to_settings(config), lambda _: None)
            console.show_facts(describe_resume(checkpoint, config))
            for part in stateful.values():
                part.load(checkpoint, console.note)
                job.role.barrier()  # Some ranks read more slowly, and only the host may wait long.
        if checkpoint and checkpoint.manifest.critic and not plan.critic:
            console.note("this run has no critic, so its checkpoints will leave that one's out")
            state.critic_steps, state.critic_learning_rates = 0, []
        saver, spare = None, None
        if plan.spec.trains and config.can_be_saved:
            own_job = job.apart()
            make_saver = partial(
                Saver,
                config=config.saving,
                parts=stateful,
                job=own_job,
                identity=identity,
                settings=to_settings(config),
                note=console.note,
            )
            saver = make_saver(store) if store else None
            spare = partial(spare_saver, make_saver, early_exit, own_job.everyone, console.note)
        if saver and world.size == 1:  # With more, a failure ends the process without cleaning up.
            cleanup.callback(saver.wait)

        world.barrier()  # Every rank has looked at the output folders before any writes there.
        resumed = checkpoint.folder if checkpoint else None
        status.start(lambda: state.step, plan.steps, resumed, saves=bool(saver))
        logs = None
        if world.rank == 0:
            moved = take_over_outputs(plan, store, checkpoint)
            status.write("running")
            console.show_facts(("note", f"a later checkpoint is now {path}") for path in moved)
            logs = cleanup.enter_context(closing(Logs(config, checkpoint, console)))
        is_logged = world.broadcast(logs.last_step if logs else 0, 0) >= state.step
        profiler = cleanup.enter_context(
            closing(Profiler(config.monitoring, config.saving, world, console.note))
        )
        profiler.note_if_past(state.step)
        if store and saver and config.saving.audit_trail:
            _start_trail(store, saver, state, checkpoint, world)
        rescue = Rescue(job, saves=bool(spare))
        loop = Loop(
            parts,
            plan.steps,
            world,
            state=state,
            saver=saver,
            spare_saver=spare,
            rescue=rescue,
            export=Exporter(plan, parts.trainer, world, console.note),
            should_exit=partial(early_exit.is_due, ranks=world),
            log=logs.write if logs else None,
            unlogged=checkpoint.manifest.metrics if checkpoint and not is_logged else None,
            show_samples=partial(_show_samples, plan, logs, world),
            around_step=profiler.step,
        )
        status.start(lambda: loop.finished_step, plan.steps, resumed, saves=bool(saver))
        with (
            rescue.guarding(loop),
            hangs_limited(timeout.total_seconds(), world.rank, rescue.abort),
        ):
            loop.run()
        if plan.spec.trains and (kept := with_default_export(plan, early_exit, world)):
            plan = kept
            Exporter(plan, parts.trainer, world)(state.step)
        profiler.write()

        if parts.evaluator:
            console.show_results(parts.evaluator.first, parts.evaluator.latest)
        console.close()
        facts = list(describe_end(plan, state.step, early_exit))
        if world.rank == 0:
            stop = dict(facts).get("stopped")
            status.write("stopped" if stop else "finished", f"stopped {stop}" if stop else "")
        status.close()
        console.show_facts(facts)
        result = world.broadcast(logs and _result(plan, state.step, store, logs), 0)
    assert result
    return result


def _show_samples(
    plan: Plan,
    logs: Logs | None,
    world: Ranks,
    step: int,
    samples: SampleShare,
    advantages: Advantages,
) -> ShownSamples:
    if logs:
        for task, table in (samples.table.named_tasks() or {UNNAMED: samples.table}).items():
            logs.note_failure(task, table.commonest_failure())
    if not (groups := plan.config.monitoring.log_samples * plan.config.saving.has_logs):
        return ShownSamples()
    write = partial(logs.write_samples, step) if logs else None
    return ShownSamples.of(samples, advantages, groups, world, plan.codec, write)


def _result(plan: Plan, step: int, store: Store | None, logs: Logs) -> TrainResult:
    exports = plan.config.saving.exports_at(step, plan.steps)
    written = {flag: folder for flag, folder in exports.items() if folder.exists()}
    return TrainResult(
        step=step,
        metrics=logs.metrics,
        warnings=logs.warnings,
        save=store.root if store else None,
        checkpoint=store.latest() if store else None,
        save_hf=written.get("--save-hf"),
        save_lora=written.get("--save-lora"),
    )


def _check_decay(checkpoint: Checkpoint, plan: Plan) -> None:
    """A decay spans the run by default, so the rate would jump if the run's length changed."""
    then, now = checkpoint.manifest.settings, plan.config.optimizer
    decays = {then["lr-decay-style"], now.lr_decay_style} <= {"linear", "cosine"}
    if not (decays and checkpoint.with_optimizer) or now.lr_decay_iters:
        return
    batch = BatchConfig(
        train_iters=then.get("train-iters"),
        num_epoch=then.get("num-epoch"),
        grpo_prompts_per_step=then["grpo-prompts-per-step"],
        global_batch_size=then.get("global-batch-size"),
    )
    earlier = max(plan.steps_under(batch) - then.get("num-critic-only-steps", 0), 1)
    if (span := then.get("lr-decay-iters") or earlier) != (
        steps := plan.spec.policy_steps(plan.steps)
    ):
        raise InputError(
            f"the learning rate in {checkpoint.folder} decays over {span} steps, and this run has "
            f"{steps}{' after those of the critic alone' * (steps < plan.steps)}. Pass "
            f"--lr-decay-iters {span} to keep that schedule, which ends at --min-lr, or "
            f"--lr-decay-iters {steps} to jump to this run's"
        )


def _check_resume(checkpoint: Checkpoint, config: Config, steps: int) -> None:
    if not config.spec.trains:
        raise InputError(
            f"--debug-rollout-only resumes nothing; to sample from {checkpoint.folder}, pass it "
            "as --pretrained-checkpoint, with another --save"
        )
    if checkpoint.manifest.run_state.step > steps:
        raise InputError(
            f"{checkpoint.folder} is past this run's {steps} steps, which count from its "
            "beginning; lengthen the run, or choose an earlier --ckpt-step"
        )
    has_pool = checkpoint.manifest.has_pool and checkpoint.with_data_position
    if has_pool and not config.batch.partial_rollout:
        raise InputError(
            f"{checkpoint.folder} holds unfinished samples, whose prompts this run would skip; add "
            "--partial-rollout, or start from its weights with --pretrained-checkpoint"
        )
    save = Path(config.saving.save or "").resolve()
    is_in_place = checkpoint.folder.parent.resolve() == save
    if config.saving.audit_trail and is_in_place and not checkpoint.with_optimizer:
        raise InputError(
            "--no-load-optim would break the --audit-trail in its folder; pass that folder as "
            "--load, with a new --save"
        )
    then = checkpoint.manifest.settings
    stored = OptimizerSettings(optimizer=then["optimizer"], sgd_momentum=then["sgd-momentum"])
    if stored.moments != config.optimizer.moments and checkpoint.with_optimizer:
        raise InputError(
            f"the optimizer in {checkpoint.folder} keeps {list(stored.moments)}, and this one "
            f"{list(config.optimizer.moments)}; pass --no-load-optim to start it afresh"
        )


def _start_trail(
    store: Store, saver: Saver, state: RunState, checkpoint: Checkpoint | None, world: Ranks
) -> None:
    """The first step is audited against the state that it starts from."""
    folder = store.folder(state.step)
    if not world.broadcast(state.step in store.steps(), 0):
        saver.save(state, checkpoint.manifest.metrics if checkpoint else {})
    elif world.rank == 0:
        (folder / TRAIL_MARK).touch()
