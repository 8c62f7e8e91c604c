"""Everything that a run logs as it goes: metrics, samples and warnings. Only rank 0 has it."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from megatron_rl.checkpoint.resume import Checkpoint
from megatron_rl.config import Config
from megatron_rl.config.flags import to_settings, to_yaml
from megatron_rl.metrics.files import (
    CONFIG_FILE,
    LINE_VERSION,
    METRICS_FILE,
    SAMPLES_FILE,
    WARNINGS_FILE,
)
from megatron_rl.metrics.sinks import JsonlSink, TensorBoardSink, WandbSink
from megatron_rl.run.console import Console
from megatron_rl.run.watchdog import Watchdog
from megatron_rl.util.files import atomic_write


class Logs:
    def __init__(self, config: Config, checkpoint: Checkpoint | None, console: Console) -> None:
        """Takes the files back to the checkpoint's step, since the run writes the rest anew."""
        self.metrics: list[dict[str, float]] = []
        self.warnings: list[str] = []
        # A run that resumes from its initial state logs step 0 anew.
        self.last_step = (checkpoint.manifest.run_state.step or -1) if checkpoint else -1
        self._console, self._watchdog = console, Watchdog(config, self._warn)
        self._files: dict[str, JsonlSink] = {}
        self._boards: list[TensorBoardSink | WandbSink] = []
        self._cleanup = ExitStack()
        saving = config.saving
        folder = Path(saving.save) if saving.save else None
        if folder:
            self._open_files(config, folder)
        if project := saving.wandb_project:
            self._open(WandbSink(project, saving.wandb_exp_name, folder, to_settings(config)))
        if board := saving.tensorboard_dir or (folder and folder / "tensorboard"):
            self._open(TensorBoardSink(Path(board), first_step=self.last_step + 1))

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        """metrics.jsonl is the record of what was logged, so it comes after the dashboards."""
        self.metrics.append({"step": step, **metrics})
        for board in self._boards:
            board.write(step, metrics)
        self._append(METRICS_FILE, step, [metrics])
        self._console.write(step, metrics)
        self._watchdog.write(step, metrics)

    def write_samples(self, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        self._append(SAMPLES_FILE, step, [{"version": LINE_VERSION, **row} for row in rows])
        for board in self._boards:
            board.write_samples(step, rows)

    def close(self) -> None:
        self._cleanup.close()

    def _open_files(self, config: Config, folder: Path) -> None:
        with atomic_write(folder / CONFIG_FILE) as file:
            file.write(to_yaml(config).encode())
        metrics, samples, warnings = (
            JsonlSink(folder / name) for name in (METRICS_FILE, SAMPLES_FILE, WARNINGS_FILE)
        )
        samples.rewind_to(self.last_step)
        self.last_step = metrics.rewind_to(self.last_step)
        self.metrics = metrics.read()
        warnings.rewind_to(self.last_step)
        earlier = warnings.read()
        self.warnings = [row["message"] for row in earlier]
        self._watchdog.catch_up(self.metrics, {row["kind"] for row in earlier})
        self._files = {METRICS_FILE: metrics, SAMPLES_FILE: samples, WARNINGS_FILE: warnings}

    def _open(self, board: TensorBoardSink | WandbSink) -> None:
        self._boards.append(self._cleanup.enter_context(closing(board)))

    def _warn(self, step: int, kind: str, message: str) -> None:
        self.warnings.append(message)
        self._append(
            WARNINGS_FILE, step, [{"version": LINE_VERSION, "kind": kind, "message": message}]
        )
        self._console.show_facts([("warning", message)])

    def _append(self, name: str, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        if name in self._files:
            self._files[name].append(step, rows)
