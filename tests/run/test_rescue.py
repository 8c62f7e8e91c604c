"""A signal, a failure or a hang saves the finished steps, and a resume is the unbroken run."""

import json
import os
import shutil
import signal
import subprocess
import threading
import time
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch

import megatron_rl
from megatron_rl.checkpoint.manifest import MANIFEST
from megatron_rl.checkpoint.store import Store
from tests.support.checkpoints import (
    assert_same_training,
    checkpoint_names,
    differing_state,
    iteration,
)
from tests.support.marks import slow
from tests.support.paths import FIXTURES
from tests.support.processes import BIN
from tests.support.ranks import launch, on_ranks
from tests.support.runs import read_weights, replace_with, train, try_train

pytestmark = pytest.mark.megatron

TP, PP = "--tensor-model-parallel-size=2", "--pipeline-model-parallel-size=2"
LAG = ["--rollout-num-gpus=1", "--rl-generation-lag=1"]
HF, LORA = "--train-backend=hf", "--lora-rank=2"
OFFLOAD = ["--bf16", "--rl-offload-optimizer-during-inference"]
# Both functions draw random numbers, so that a checkpoint's generator must be the step's own.
USER_CODE = """
import ctypes, os, pathlib, signal, sys, time, torch
LAUNCHER = os.getppid()  # Later, an orphan would get init.
def act(place):
    noise = torch.rand(())
    folder = pathlib.Path(__file__).parent
    where, _, action = os.environ.get("FAULT", "").partition(" ")
    log = folder / "run" / "metrics.jsonl"
    if where == f"{place}:{os.environ['RANK']}" and log.exists() and '"step": 2' in log.read_text():
        exec(action)
    return noise
def advantage(groups):
    noise = float(act("advantage"))
    return [[noise + n for n in range(len(group))] for group in groups]
calls = []
def loss(log_probs, advantages, **_):
    return -log_probs * advantages * act("loss") * (float("nan") if calls else 1)
"""
RAISE = "raise LookupError('the original error')"
STALL = "time.sleep(3600)"


@pytest.fixture
def flags(run_flags, tmp_path):
    (tmp_path / "own.py").write_text(USER_CODE)
    own = [f"--custom-{n}-function-path={tmp_path}/own.py:{n}" for n in ("advantage", "loss")]
    return [*run_flags, *own, "--train-iters=3"]


def status(folder):
    return json.loads((folder / "status.json").read_text())


def broken(flags, tmp_path, fault="", ranks=1, **options):
    return try_train(
        *flags, "--save", tmp_path / "run", ranks=ranks, env={"FAULT": fault}, **options
    )


def assert_goes_on(flags, tmp_path, outcome, state, cause, ranks=1, **options):
    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    assert checkpoint_names(run) == ["iter_0000002"], outcome.output
    found = status(run)
    assert (found["state"], found["step"], found["steps"]) == (state, 2, 3)
    for text in (cause, "step 2 is saved"):
        assert text in outcome.output and text in found["message"]
    train(*flags, "--save", unbroken, "--save-interval=2", ranks=ranks, **options)
    assert differing_state(iteration(run, 2), iteration(unbroken, 2)) == []
    train(*flags, "--save", run, ranks=ranks, **options)
    assert_same_training(run, unbroken, 3)
    assert checkpoint_names(run) == ["iter_0000003"] and status(run)["state"] == "finished"


@pytest.mark.parametrize(
    ("place", "ranks", "more"),
    [
        ("advantage:0", 1, []),
        ("loss:1", 2, [PP]),
        slow("loss:0", 1, [HF, "--async-save"]),
        slow("advantage:1", 2, ["--use-distributed-optimizer", "--global-batch-size=4"]),
        slow("loss:1", 2, [HF, LORA]),
        slow("loss:1", 2, [TP, LORA]),
        slow("loss:0", 2, LAG),
        slow("advantage:1", 2, [*LAG, "--update-weights-interval=3"]),
        slow("loss:1", 2, ["--update-weights-interval=3"]),
    ],
)
def test_an_exception_on_one_rank_saves_the_finished_steps(flags, tmp_path, place, ranks, more):
    outcome = broken([*flags, *more], tmp_path, f"{place} {RAISE}", ranks)
    assert outcome.statuses == [1] * ranks and outcome.output.count("Traceback") == 1
    assert_goes_on([*flags, *more], tmp_path, outcome, "failed", "the original error", ranks)


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], [HF]])
def test_numbers_that_are_drawn_during_the_save_are_not_in_it(flags, tmp_path, more):
    fault = "loss:0 os.kill(os.getpid(), signal.SIGTERM)\nwhile True: torch.rand(())"
    outcome = broken([*flags, *more], tmp_path, fault, 2)
    assert_goes_on([*flags, *more], tmp_path, outcome, "stopped", "got SIGTERM", 2)


@pytest.mark.slow
@pytest.mark.gpu
def test_a_failure_on_a_gpu_saves_the_finished_steps(flags, tmp_path):
    outcome = broken(flags, tmp_path, f"loss:1 {RAISE}", 2, device="cuda")
    assert_goes_on(flags, tmp_path, outcome, "failed", "the original error", 2, device="cuda")


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "more"), [(1, [HF]), (2, ["--use-distributed-optimizer"])])
def test_a_gradient_that_is_not_finite_is_never_applied(flags, tmp_path, ranks, more):
    outcome = broken([*flags, *more], tmp_path, "loss:0 calls.append(1)", ranks)
    assert_goes_on([*flags, *more], tmp_path, outcome, "diverged", "training diverged", ranks)


def in_step_3(target, rank, action, call=1):
    """Acts at that call of the target, counting from the start of the third step."""
    original, calls = resolve_name(target), []
    step = resolve_name("megatron_rl.run.loop:Loop._step")

    def counted(loop, watch):
        if loop.state.step == 2:
            replace_with(target, interrupted)
        return step(loop, watch)

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == call:
            action()
        return original(*arguments)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    if os.environ["RANK"] == str(rank):
        replace_with("megatron_rl.run.loop:Loop._step", counted)


def signal_and_stall(number):
    os.kill(os.getpid(), number)
    time.sleep(3600)


def fail():
    raise LookupError("the original error")


DECODE = "megatron_rl.engine.engine:Engine.step"
UPDATE = "megatron_rl.backends.megatron.train.trainer:MegatronTrainer.update"


@pytest.mark.parametrize(
    ("number", "ranks", "more"),
    [
        (signal.SIGTERM, 1, []),
        slow(signal.SIGINT, 1, OFFLOAD),
        slow(signal.SIGHUP, 1, ["--update-weights-interval=3"]),
        slow(signal.SIGTERM, 2, [TP]),
        slow(signal.SIGINT, 2, OFFLOAD),
        slow(signal.SIGTERM, 2, ["--rollout-num-gpus=1", "--async-save"]),
    ],
)
def test_a_signal_does_not_wait_for_the_rollout(flags, tmp_path, number, ranks, more):
    flags = [word for word in flags if not ("--bf16" in more and word == "--fp32")]
    flags += more
    stop = partial(in_step_3, DECODE, ranks - 1, partial(signal_and_stall, number), 4)
    outcome = broken(flags, tmp_path, ranks=ranks, prepare=stop)
    assert outcome.statuses == [128 + number] * ranks and "Traceback" not in outcome.output
    assert_goes_on(flags, tmp_path, outcome, "stopped", f"got {number.name}", ranks)


def signal_and_linger():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(2)


def stall_in_step_4_after(first):
    first()
    step = resolve_name("megatron_rl.run.loop:Loop._step")
    replace_with(
        "megatron_rl.run.loop:Loop._step",
        lambda loop, watch: time.sleep(3600) if loop.state.step == 3 else step(loop, watch),
    )


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_between_two_updates_waits_for_the_last(flags, tmp_path, ranks):
    flags += ["--global-batch-size=4", "--train-iters=4"]
    stop = partial(stall_in_step_4_after, partial(in_step_3, UPDATE, 0, signal_and_linger, 2))
    assert broken(flags, tmp_path, ranks=ranks, prepare=stop).statuses == [143] * ranks
    train(*flags, "--save", tmp_path / "unbroken", "--exit-interval=3", ranks=ranks)
    assert differing_state(*(iteration(tmp_path / n, 3) for n in ("run", "unbroken"))) == []


@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_weights_between_two_updates_are_never_saved(flags, tmp_path, ranks):
    flags += ["--global-batch-size=4", "--save", tmp_path / "run"]
    train(*flags, "--exit-interval=1", ranks=ranks)
    outcome = try_train(*flags, ranks=ranks, prepare=partial(in_step_3, UPDATE, ranks - 1, fail, 2))
    left = f"step 2 could not be saved, and the latest checkpoint is {tmp_path}/run/iter_0000001"
    assert left in outcome.output and left in status(tmp_path / "run")["message"]
    assert checkpoint_names(tmp_path / "run") == ["iter_0000001"]


def without_room_for_the_rescue():
    if os.environ["RANK"] == "0":
        replace_with("megatron_rl.run.saver:Manifest.write", lambda *_: os.write(-1, b""))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_rescue_that_fails_does_not_hide_the_first_error(flags, tmp_path, ranks):
    fault = f"advantage:{ranks - 1} {RAISE}"
    outcome = broken(flags, tmp_path, fault, ranks, prepare=without_room_for_the_rescue)
    assert outcome.statuses == [1] * ranks and checkpoint_names(tmp_path / "run") == []
    for text in ("the original error", "cannot save step 2 (Bad file descriptor)"):
        assert text in outcome.output and text in status(tmp_path / "run")["message"]


@pytest.mark.slow
def test_a_killed_rank_is_recorded_by_another(flags, tmp_path):
    broken(flags, tmp_path, "advantage:0 os.kill(os.getpid(), 9)", 2)
    found = status(tmp_path / "run")
    assert found["state"] == "failed" and "rank 0 is frozen or dead" in found["message"]
    assert "there is no checkpoint" in found["message"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_torchrun_saves(flags, tmp_path, number):
    launcher = [BIN / "torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "megatron_rl"]
    fault = f"advantage:1 os.kill(LAUNCHER, {number}); {STALL}"
    done = subprocess.run(
        list(map(str, [*launcher, "train", *flags, "--save", tmp_path / "run"])),
        env=os.environ | {"FAULT": fault},
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert f"got {number.name}; step 2 is saved" in done.stderr
    assert checkpoint_names(tmp_path / "run") == ["iter_0000002"]


@pytest.mark.slow
def test_torchrun_waits_for_a_step_that_outlasts_its_own_30_seconds(flags, tmp_path):
    launcher = [BIN / "torchrun", "--nproc-per-node=2", "--rdzv-backend", "loopback"]
    words = ["-m", "megatron_rl", "train", *flags, "--global-batch-size=4", "--train-iters=4"]
    # Within step 3's second update. The first has changed the weights by then.
    fault = """loss:0 seen = sys.__dict__.setdefault("seen", []); seen.append(1)
if len(seen) == 2: os.kill(LAUNCHER, signal.SIGTERM); time.sleep(35)"""
    command = list(map(str, [*launcher, *words, "--save", tmp_path / "run"]))
    env = os.environ | {"FAULT": fault}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=400)
    assert "got SIGTERM; step 3 is saved" in done.stderr, done.stderr


DEAF = (
    "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM]); signal.signal(14, signal.SIG_IGN)"
)


@pytest.mark.parametrize(
    ("place", "ranks", "action"),
    [
        ("advantage:0", 1, STALL),
        slow("loss:0", 1, "9**9**9**9"),
        slow("loss:1", 2, STALL),
        slow("loss:0", 1, f"{DEAF}; {STALL}"),
        slow("advantage:1", 2, f"{DEAF}; {STALL}"),
    ],
)
def test_a_function_that_hangs_is_named_with_its_stack(flags, tmp_path, place, ranks, action):
    timeout = f"--distributed-timeout-minutes={(3 if ranks == 1 else 9) / 60}"
    outcome = broken([*flags, timeout], tmp_path, f"{place} {action}", ranks)
    name, rank = place.split(":")
    assert outcome.statuses == [1] * ranks, outcome.output
    for text in (f"rank {rank} hangs in --custom-{name}-function-path", f"in {name}\n", "in act"):
        assert text in outcome.output and text in status(tmp_path / "run")["message"]
    assert checkpoint_names(tmp_path / "run") == ["iter_0000002"]


@pytest.mark.slow
def test_a_hang_that_keeps_the_gil_still_ends_with_its_stack(flags, tmp_path):
    fault = f"loss:0 {DEAF}; ctypes.PyDLL(None).sleep(3600)"
    outcome = broken([*flags, "--distributed-timeout-minutes=0.05"], tmp_path, fault)
    assert outcome.statuses == [1] and 'own.py", line' in outcome.output


@pytest.mark.slow
def test_a_slow_rollout_is_no_hang(flags, tmp_path):
    delay = partial(in_step_3, DECODE, 0, partial(time.sleep, 5))
    assert "step 3/3" in train(*flags, "--distributed-timeout-minutes=0.05", prepare=delay).output


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def with_steps_of_11_minutes(then):
    """Only the first rank's clock jumps, and the others must follow it."""
    from megatron_rl.run import loop

    step, clock = loop.Loop._step, [0.0]

    def long_step(self, watch):
        clock[0] += 660 * (os.environ["RANK"] == "0")
        return step(self, watch)

    loop.Loop._step = long_step
    loop.time = type("Clock", (), {"monotonic": lambda: clock[0]})
    then()


@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_a_kill_loses_at_most_30_minutes(flags, tmp_path, ranks):
    prepare = partial(with_steps_of_11_minutes, partial(in_step_3, DECODE, 0, kill))
    broken(flags, tmp_path, ranks=ranks, prepare=prepare)
    assert checkpoint_names(tmp_path / "run") == ["iter_0000002"]
    assert ranks > 1 or status(tmp_path / "run")["state"] == "running"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "steps"),
    [
        ([], [3]),
        (["--async-save", "--save-interval=2", "--max-checkpoints-to-keep=1"], [2, 3]),
        (["--audit-trail"], [0, 1, 2, 3]),
    ],
)
def test_a_timed_checkpoint_replaces_the_last_of_its_kind(flags, tmp_path, more, steps):
    flags += ["--train-iters=4", "--save-interval-in-mins=1e-9", *more]
    run = tmp_path / "run"
    try_train(*flags, "--save", run, prepare=kill_in_step_4)
    assert Store(run).steps() == steps
    for folder in (run, tmp_path / "unbroken"):
        train(*flags, "--save", folder)
    assert_same_training(run, tmp_path / "unbroken", 4)
    assert (3 in Store(run).steps()) == ("--audit-trail" in more)


def kill_in_step_4():
    step = resolve_name("megatron_rl.run.loop:Loop._step")

    def killed(loop, watch):
        if loop.state.step == 3:
            loop.saver.wait()
            kill()
        return step(loop, watch)

    replace_with("megatron_rl.run.loop:Loop._step", killed)


@pytest.mark.parametrize(
    ("kinds", "keep", "left"),
    [
        ("_t_t", None, [0, 2, 3]),
        ("_t_t", 1, [2, 3]),
        ("_trr", 1, [0, 1, 3]),
        ("_trt", 1, [0, 3]),
        ("tr__", None, [2, 3]),
    ],
)
def test_timed_and_rescued_checkpoints_never_displace_a_regular_one(tmp_path, kinds, keep, left):
    store = Store(tmp_path)
    for step, kind in enumerate(kinds):
        store.folder(step).mkdir()
        mark = {"t": "timed", "r": "rescued"}.get(kind, "weights")
        (store.folder(step) / mark).touch()
        manifest = {"format_version": 2, "files": {mark: {}}}
        (store.folder(step) / MANIFEST).write_text(json.dumps(manifest))
    store.prune(keep)
    assert store.steps() == left


def after_minutes(minutes, folder):
    os.chdir(folder)
    own = minutes if os.environ["RANK"] == "0" else 0
    replace_with("megatron_rl.runtime.signals:EarlyExit.minutes", own)


@pytest.mark.parametrize(
    ("flag", "ranks", "more"),
    [("--save-hf", 1, []), slow("--save-lora", 2, [LORA, TP]), slow("--save-hf", 2, LAG)],
)
def test_a_long_run_without_a_folder_keeps_its_weights(run_flags, tmp_path, flag, ranks, more):
    options = {"ranks": ranks, "prepare": partial(after_minutes, 10, tmp_path)}
    output = train(*run_flags, *more, **options).output
    train(*run_flags, *more, flag, tmp_path / "named", **options)
    (kept,) = (tmp_path / "runs").iterdir()
    assert f"runs/{kept.name}" in output and read_weights(kept)
    torch.testing.assert_close(read_weights(kept), read_weights(tmp_path / "named"), rtol=0, atol=0)


def failing_after(minutes, folder):
    after_minutes(minutes, folder)
    in_step_3(DECODE, int(os.environ["WORLD_SIZE"]) - 1, fail)


@pytest.mark.parametrize(("ranks", "more"), [(1, []), slow(2, [TP]), slow(2, LAG[:1])])
def test_a_long_run_that_breaks_without_save_can_go_on(run_flags, tmp_path, ranks, more):
    flags = [*run_flags, *more, "--train-iters=4", "--save-hf", tmp_path / "model"]
    outcome = try_train(*flags, ranks=ranks, prepare=partial(failing_after, 10, tmp_path))
    (kept,) = (tmp_path / "runs").iterdir()
    assert 0 not in outcome.statuses and f"runs/{kept.name}" in outcome.output
    assert "resume:" in train(*flags, "--save", kept, ranks=ranks).output
    train(*flags, "--save", tmp_path / "unbroken", ranks=ranks)
    assert differing_state(iteration(kept, 4), iteration(tmp_path / "unbroken", 4)) == []


def interrupted_again_while_saving():
    in_step_3(DECODE, 0, partial(signal_and_stall, signal.SIGINT))
    publish = Store.publish
    Store.publish = lambda *given: (signal.raise_signal(signal.SIGINT), publish(*given))


def test_a_second_ctrl_c_does_not_cut_the_save_short(flags, tmp_path):
    outcome = broken(flags, tmp_path, prepare=interrupted_again_while_saving)
    assert outcome.statuses == [130] and "quits without them" in outcome.output
    assert checkpoint_names(tmp_path / "run") == ["iter_0000002"]


def test_a_resume_keeps_what_the_user_added_to_the_runs_files(flags, tmp_path):
    run = tmp_path / "run"
    broken(flags, tmp_path, f"advantage:0 {RAISE}")
    (iteration(run, 2) / "notes.md").write_text("It broke here.")
    edited = "# The second try.\n" + (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(edited)
    for _ in range(2):
        train("--config", run / "config.yaml")
    assert checkpoint_names(run) == ["iter_0000002", "iter_0000003"]
    assert [path.read_text() for path in run.glob("superseded_*.yaml")] == [edited]


@pytest.mark.slow
def test_a_short_run_without_a_folder_leaves_no_files(run_flags, tmp_path):
    train(*run_flags, prepare=partial(after_minutes, 9, tmp_path))
    broke = try_train(*run_flags, "--train-iters=3", prepare=partial(failing_after, 9, tmp_path))
    assert "the original error" in broke.output
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_the_weights_are_kept_where_runs_cannot_be_made(run_flags, tmp_path):
    (tmp_path / "runs").touch()
    output = train(*run_flags, prepare=partial(after_minutes, 10, tmp_path)).output
    kept = Path(output.split()[-1])
    assert read_weights(kept)
    shutil.rmtree(kept)


def without_room_for_the_status():
    replace_with("megatron_rl.run.status:atomic_write", lambda _: open("/dev/full", "wb", 0))  # noqa: PTH123, SIM115


def test_the_status_is_as_released(run_flags, tmp_path):
    train(*run_flags, HF, "--save", tmp_path, "--exit-interval=1")
    assert status(tmp_path) == status(FIXTURES / "status_v1")


@pytest.mark.slow
def test_a_status_that_cannot_be_written_ends_no_run(run_flags, tmp_path):
    train(*run_flags, "--save", tmp_path, prepare=without_room_for_the_status)
    assert checkpoint_names(tmp_path) == ["iter_0000002"]


def settings_of(model, prompts, folder):
    own = {"hf_checkpoint": model, "prompt_data": prompts, "rm_type": "exact", "save": folder}
    sizes = {"grpo_prompts_per_step": 2, "grpo_group_size": 2, "rollout_max_response_len": 4}
    return own | sizes | {"train_iters": 3, "fp32": True}


def surroundings():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return handlers, dict(os.environ), torch.get_rng_state().tolist()


def interrupted_and_resumed_in_a_thread(settings):
    in_step_3(DECODE, 0, partial(signal_and_stall, signal.SIGINT))
    os.environ.pop("NVIDIA_TF32_OVERRIDE")
    before, results = surroundings(), []
    with pytest.raises(KeyboardInterrupt):
        megatron_rl.train(**settings)
    assert surroundings() == before and checkpoint_names(settings["save"]) == ["iter_0000002"]
    settings |= {"exit_signal_handler": True}
    thread = threading.Thread(target=lambda: results.append(megatron_rl.train(**settings)))
    thread.start()
    thread.join()
    assert surroundings() == before
    return results[0].step


def test_python_gets_its_interrupt_and_its_process_as_it_was(tiny, prompt_file, tmp_path):
    settings = settings_of(tiny("llama"), prompt_file, tmp_path)
    assert on_ranks(1, interrupted_and_resumed_in_a_thread, settings) == 3


def terminated(settings):
    in_step_3(DECODE, 0, partial(signal_and_stall, signal.SIGTERM))
    megatron_rl.train(**settings)


@pytest.mark.slow
def test_sigterm_ends_a_python_program_after_the_save(tiny, prompt_file, tmp_path):
    outcome = launch(1, terminated, settings_of(tiny("llama"), prompt_file, tmp_path))
    assert outcome.statuses == [-signal.SIGTERM] and checkpoint_names(tmp_path) == ["iter_0000002"]
