"""Files that metrics are written to. Each step is flushed, so a kill loses none."""

import json
import math
import time
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any, Protocol

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from megatron_rl.util.files import atomic_write
from megatron_rl.util.keys import derive_seed

METRICS_FILE = "metrics.jsonl"


class Sink(Protocol):
    def write(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def close(self) -> None: ...


class JsonlSink:
    def __init__(self, path: Path) -> None:
        self._path = path

    def rewind_to(self, step: int) -> int:
        """Moves later lines, which the run will write anew, to a file beside this one.

        Returns the last step that is left, or -1.
        """
        lines = self._path.read_bytes().splitlines(keepends=True) if self._path.exists() else []
        steps = list(takewhile(lambda logged: logged <= step, map(_step_of, lines)))
        if len(steps) < len(lines):
            with self._path.with_name(f"superseded_{self._path.name}").open("ab") as file:
                file.writelines(line.rstrip() + b"\n" for line in lines[len(steps) :])
            with atomic_write(self._path) as file:
                file.writelines(lines[: len(steps)])
        return int(steps[-1]) if steps else -1

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **metrics}) + "\n")

    def close(self) -> None:
        """The file is open only while a step is written."""


class TensorBoardSink:
    """Writes events itself, as torch's SummaryWriter would rewrite the `@` in `pass@k`."""

    def __init__(self, folder: Path, first_step: int) -> None:
        # Readers go by the files' names, which must sort by start even within a second.
        stamps = [path.name.split(".")[3] for path in folder.glob("events.out.tfevents.*")]
        stamp = max([int(time.time()), *(int(word) + 1 for word in stamps if word.isdecimal())])
        folder.mkdir(parents=True, exist_ok=True)
        self._writer = RecordWriter(
            (folder / f"events.out.tfevents.{stamp}.megatron_rl").open("ab")
        )
        self._add(file_version="brain.Event:2")
        # Readers drop what earlier starts wrote from this step on.
        self._add(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        self._add(step=step, summary=Summary(value=values))

    def _add(self, **content: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), **content).SerializeToString())
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WandbSink:
    """A resumed run goes on in the same W&B run, whose id follows from the --save folder."""

    def __init__(
        self, project: str, name: str | None, folder: Path | None, settings: Mapping[str, Any]
    ) -> None:
        import wandb

        self._run = wandb.init(
            project=project,
            name=name,
            dir=folder,
            config=dict(settings),
            id=f"{derive_seed(str(folder.resolve())):016x}" if folder else None,
            resume="allow" if folder else None,
            settings=wandb.Settings(silent=True, console="off"),
        )
        # W&B's own step cannot go back, and a resumed run's may.
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def close(self) -> None:
        self._run.finish()


def _step_of(line: bytes) -> float:
    """A line that a kill cut short counts as later than any."""
    try:
        return float(json.loads(line)["step"]) if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf
