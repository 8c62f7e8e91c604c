"""`megatron_rl.train`: a run from Python, which leaves the process fit for another."""

import gc
import signal
import sys
import traceback
from contextlib import ExitStack
from typing import Any

from megatron_rl.cli.quiet import libraries_silenced
from megatron_rl.config.python_settings import read_python_settings
from megatron_rl.run.launch import accept
from megatron_rl.run.result import TrainResult
from megatron_rl.runtime.huge_pages import prefer_huge_pages
from megatron_rl.runtime.stopping import EarlyExit
from megatron_rl.util.problems import Problems
from megatron_rl.util.user_code import forget_loaded_code


def train(**settings: Any) -> TrainResult:
    """Trains as `megatron-rl train` does. Under torchrun, every rank makes the same call.

    The settings are the flags' names with underscores, such as `train_iters=100`. `rewards`,
    `tools`, `environment` and `agent` take functions and classes themselves, and data may be a
    list of rows or a `datasets.Dataset`. Refused settings raise `InputError`, with all their
    problems in one list.
    """
    prefer_huge_pages()
    problems = Problems()
    config = read_python_settings(settings, problems)
    with libraries_silenced(), ExitStack() as cleanup:
        if config.saving.exit_signal_handler:
            cleanup.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        early_exit = EarlyExit(config.saving)
        config, notes = accept(config, problems)
        from megatron_rl.run import training
        from megatron_rl.runtime.device import give_memory_back

        forget_loaded_code()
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


def _forget_megatrons_groups() -> None:
    """Groups that are still alive are the caller's own, for which the run was refused."""
    import torch.distributed as dist

    state = sys.modules.get("megatron.core.parallel_state")
    if state and not dist.is_initialized():
        state.destroy_model_parallel()
