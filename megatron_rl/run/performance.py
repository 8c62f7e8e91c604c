"""Measures a run's speed: the `perf/` metrics, and traces from torch's profiler."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch.profiler import profile, record_function

from megatron_rl.batch.table import SampleTable
from megatron_rl.config import MonitoringConfig, SavingConfig
from megatron_rl.metrics.performance import in_phase, phase_wrapper
from megatron_rl.runtime.device import current_device, peak_flops, take_peak_memory
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.util.files import keeping_earlier


def step_performance(table: SampleTable, seconds: float, ranks: Ranks) -> dict[str, float]:
    """Collective. Every sample's prompt counts among the tokens, even where it is shared."""
    tokens = int((table.prompt_length + table.response_length).sum())
    peaks = ranks.gather(take_peak_memory(current_device()))
    return {
        "perf/tokens_per_gpu_per_second": tokens / seconds / ranks.size,
        "perf/peak_memory_gb": max(peaks) / 2**30,
    }


def training_performance(
    flops_a_rank: float | None, seconds: float, device: torch.device, dtype: torch.dtype
) -> dict[str, float]:
    peak = peak_flops(device, dtype)
    return {"perf/mfu": flops_a_rank / seconds / peak} if peak and flops_a_rank is not None else {}


class Profiler:
    def __init__(
        self,
        config: MonitoringConfig,
        saving: SavingConfig,
        ranks: Ranks,
        note: Callable[[str], None],
    ) -> None:
        self._ranks, self._note = ranks, note
        self._steps = range(config.profile_step_start + 1, config.profile_step_end + 1)
        self._steps = self._steps if config.profile else range(0)
        self._is_traced = ranks.rank in (config.profile_ranks or [ranks.rank])
        self._folder = Path(saving.save or saving.tensorboard_dir or "", "profile")
        self._tracing = ExitStack()
        self._trace: profile | None = None
        self._done: list[int] = []

    def note_if_past(self, steps_done: int) -> None:
        if self._steps and steps_done >= self._steps[-1]:
            self._note(f"--profile traces nothing, as the run is past step {self._steps[-1]}")

    @contextmanager
    def step(self, number: int) -> Iterator[None]:
        """Collective. A step runs inside this."""
        if number in self._steps:
            self._done.append(number)
            if self._is_traced and self._trace is None:
                self._trace = self._tracing.enter_context(profile())
                self._tracing.enter_context(phase_wrapper(record_function))
        yield
        if number + 1 not in self._steps:
            self.write()

    def write(self) -> None:
        """Collective. Ends the trace, if one has begun."""
        if not self._done:
            return
        self.close()
        steps = f"steps_{self._done[0]}-{self._done[-1]}"
        with in_phase("writing the trace"):
            if self._trace:
                self._folder.mkdir(parents=True, exist_ok=True)
                path = self._folder / f"rank_{self._ranks.rank}.{steps}.pt.trace.json.gz"
                with keeping_earlier(path):
                    self._trace.export_chrome_trace(str(path))
            self._ranks.barrier()  # That can take minutes, and only the host may wait so long.
        self._trace, self._done = None, []
        self._note(f"the profiler's traces are in {self._folder}")

    def close(self) -> None:
        self._tracing.close()
