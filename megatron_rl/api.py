"""`megatron_rl.train`: a run from Python, which leaves the process fit for another."""

import gc
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from megatron_rl.cli.quiet import libraries_silenced
from megatron_rl.config.python_settings import read_python_settings
from megatron_rl.errors import Stopped
from megatron_rl.planning.launch import accept
from megatron_rl.run.result import TrainResult
from megatron_rl.runtime.huge_pages import prefer_huge_pages
from megatron_rl.runtime.report import report
from megatron_rl.runtime.signals import EarlyExit
from megatron_rl.util.problems import Problems
from megatron_rl.util.user_code import forget_loaded_code


def train(**settings: Any) -> TrainResult:
    """Trains as `megatron-rl train` does. Under torchrun, every rank makes the same call.

    The settings are the flags' names with underscores, such as `train_iters=100`. `rewards`,
    `tools`, `environment` and `agent` take functions and classes themselves, and data may be a
    list of rows or a `datasets.Dataset`. Refused settings raise `InputError`, with all their
    problems in one list.
    """
    try:
        with _environment_restored():
            return _train(settings)
    except Stopped as stop:
        status, number = report(stop), stop.number
    signal.raise_signal(number)  # The work is saved, so now it may do what it would have done.
    raise SystemExit(status)


def _train(settings: dict[str, Any]) -> TrainResult:
    prefer_huge_pages()
    problems = Problems()
    config = read_python_settings(settings, problems)
    with libraries_silenced(), ExitStack() as cleanup:
        early_exit = EarlyExit(config.saving)
        cleanup.enter_context(early_exit.catching_sigterm())
        config, notes = accept(config, problems)
        from megatron_rl.run import training
        from megatron_rl.runtime.device import give_memory_back

        forget_loaded_code()
        cleanup.enter_context(_torch_restored())
        cleanup.callback(give_memory_back)
        cleanup.callback(gc.collect)
        cleanup.callback(_forget_megatrons_groups)
        try:
            return training.train(config, notes, early_exit, returns_to_caller=True)
        except BaseException as error:
            # A notebook keeps the last traceback, which would keep the model and the workers.
            cause: BaseException | None = error
            while cause:
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__context__
            raise


@contextmanager
def _environment_restored() -> Iterator[None]:
    """A run sets only variables that have no value."""
    names = set(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - names:
            del os.environ[name]


@contextmanager
def _torch_restored() -> Iterator[None]:
    """A run seeds torch's generators, and may change its number of threads."""
    import torch

    threads = torch.get_num_threads()
    devices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        torch.set_num_threads(threads)


def _forget_megatrons_groups() -> None:
    """Groups that are still alive are the caller's own, for which the run was refused."""
    import torch.distributed as dist

    state = sys.modules.get("megatron.core.parallel_state")
    if state and not dist.is_initialized():
        state.destroy_model_parallel()
