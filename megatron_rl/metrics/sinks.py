"""Where metrics and samples are written. Each step is flushed, so a kill loses none."""

import io
import json
import math
import re
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.summary.writer.record_writer import RecordWriter

from megatron_rl.errors import InputError
from megatron_rl.util.files import atomic_write
from megatron_rl.util.keys import derive_seed

SampleRows = Sequence[Mapping[str, Any]]

_STEP = re.compile(rb'\{"step": ?(\d+)[,}]')
# JSON allows these as they are, but a terminal obeys them, or a reader ends the line there.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_MAX_UNWRITTEN_BYTES = 2**25

ID_FILE = "megatron_rl_wandb.json"
_ID_VERSION = 1
_UPLOAD_SECONDS = 300  # What is left after that stays on disk, for `wandb sync`.


class _GrowingFile:
    """Holds only whole records. Those that a failed write left out go with the next write."""

    def __init__(self, path: Path) -> None:
        self._path, self._unwritten = path, bytearray()

    def _add(self, records: bytes) -> None:
        if len(self._unwritten) < _MAX_UNWRITTEN_BYTES:
            self._unwritten += records
        if not self._unwritten:
            return
        with self._path.open("ab", buffering=0) as file:
            size, written = file.tell(), 0
            try:
                while written < len(self._unwritten):
                    written += file.write(self._unwritten[written:])
            except BaseException:
                if written:
                    file.truncate(size)
                raise
        self._unwritten.clear()

    def close(self) -> None:
        self._add(b"")


class JsonlSink(_GrowingFile):
    """A file of objects that each start with their step. It is open only while it is written."""

    def rewind_to(self, step: int) -> int:
        """Moves later lines, which the run will write anew, to a file beside this one.

        Returns the last step that is left, or -1.
        """
        if not self._path.exists():
            return -1
        last, kept = -1, 0
        with self._path.open("r+b") as file:
            for line in takewhile(lambda line: _step_of(line) <= step, file):
                last, kept = int(_step_of(line)), kept + len(line)
            if kept < self._path.stat().st_size:
                file.seek(kept)
                with self._path.with_name(f"superseded_{self._path.name}").open("ab") as later:
                    later.writelines(line.rstrip() + b"\n" for line in file)
                file.truncate(kept)
        return last

    def read(self) -> list[dict[str, Any]]:
        lines = self._path.read_bytes().splitlines() if self._path.exists() else []
        try:
            return list(map(json.loads, lines))
        except ValueError as error:
            raise InputError(f"{self._path} is damaged ({error}); mend or remove it") from None

    def append(self, step: int, rows: SampleRows) -> None:
        lines = (_as_json({"step": step, **row}) + "\n" for row in rows)
        self._add("".join(lines).encode())


class TensorBoardSink(_GrowingFile):
    """Writes events itself, as torch's SummaryWriter would rewrite the `@` in `pass@k`."""

    def __init__(self, folder: Path, first_step: int) -> None:
        # Readers go by the files' names, which must sort by start even within a second.
        stamps = [path.name.split(".")[3] for path in folder.glob("events.out.tfevents.*")]
        stamp = max([int(time.time()), *(int(word) + 1 for word in stamps if word.isdecimal())])
        folder.mkdir(parents=True, exist_ok=True)
        super().__init__(folder / f"events.out.tfevents.{stamp}.megatron_rl")
        # Readers drop what earlier starts wrote from this step on.
        start = _event(step=first_step, session_log=SessionLog(status=SessionLog.START))
        with suppress(OSError):  # The first step tries again.
            self._add(_event(file_version="brain.Event:2") + start)

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        self._add(_event(step=step, summary=Summary(value=values)))

    def write_samples(self, step: int, rows: SampleRows) -> None:
        """TensorBoard renders Markdown, so the text goes in an indented block, which it shows."""
        text = "\n\n".join(
            "\n".join(f"{name}: {value}" for name, value in readable(row).items()) for row in rows
        )
        block = "".join(f"    {line}\n" for line in text.splitlines())
        content = TensorProto(dtype="DT_STRING", string_val=[block.encode()])
        kind = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
        value = Summary.Value(tag="samples", tensor=content, metadata=kind)
        self._add(_event(step=step, summary=Summary(value=[value])))


def _event(**content: Any) -> bytes:
    record = io.BytesIO()
    RecordWriter(record).write(Event(wall_time=time.time(), **content).SerializeToString())
    return record.getvalue()


def _step_of(line: bytes) -> float:
    """A line that a kill cut short counts as later than any step."""
    found = _STEP.match(line)
    return int(found[1]) if found and line.endswith(b"\n") else math.inf


def _as_json(value: Any) -> str:
    return _escaped(json.dumps(value, ensure_ascii=False, default=str))


def _escaped(text: str) -> str:
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def readable(row: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a sample as a dashboard shows it, with numbers and text alone."""
    texts = {name: row[name] for name in ("prompt", "label", "response")}
    return {
        **{name: row[name] for name in ("group", "reward", "advantage", "finish_reason")},
        **{name: _escaped(v) if isinstance(v, str) else _as_json(v) for name, v in texts.items()},
    }


def login_problems() -> Iterator[str]:
    """Looks for a key as wandb does, without a prompt. A server that is down refuses no run."""
    import wandb

    try:
        is_local = wandb.setup().settings.mode in ("offline", "dryrun", "disabled")
        if not (is_local or wandb.run or wandb.login(prompt=False, verify=False)):
            yield (
                "--wandb-project needs a key; set WANDB_API_KEY, run `wandb login`, or set "
                "WANDB_MODE=offline"
            )
    except (wandb.Error, ValueError) as error:
        yield f"--wandb-project cannot log in: {error}"
    except Exception:  # Whatever else breaks wandb is noted when the run starts to log.
        return


def run_id(folder: Path, *, resumes: bool, was_logged: bool) -> str:
    """Derives the id from the folder's path and a salt kept there, so a copy gets another id.

    `was_logged` says that the checkpoint's run used W&B. Without a salt, the path was its id.
    """
    path, place = folder / ID_FILE, str(folder.resolve())
    if resumes and was_logged and not path.exists():
        return f"{derive_seed(place):016x}"
    if resumes:
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            return f"{derive_seed(place, json.loads(path.read_bytes())['salt']):016x}"
    salt = uuid.uuid4().hex
    with atomic_write(path) as file:
        file.write(json.dumps({"version": _ID_VERSION, "salt": salt}).encode())
    return f"{derive_seed(place, salt):016x}"


class WandbSink:
    def __init__(
        self, settings: Mapping[str, Any], folder: Path | None, run_id: str | None
    ) -> None:
        """`settings` are sent as they are. The run with this id goes on, if there is one."""
        import wandb

        self._sends_samples = settings["wandb-log-samples"]
        self._run = wandb.init(
            project=settings["wandb-project"],
            name=settings.get("wandb-exp-name"),
            dir=folder,
            config=dict(settings),
            id=run_id,
            resume="allow" if run_id else None,
            settings=wandb.Settings(
                silent=True,
                finish_timeout=_UPLOAD_SECONDS,
                # By itself, wandb sends the console, the command line, the code and git's remote.
                console="off",
                x_disable_meta=True,
                save_code=False,
                disable_code=True,
                disable_git=True,
            ),
        )
        # W&B's own step cannot go back, and a resumed run's may.
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def write_samples(self, step: int, rows: SampleRows) -> None:
        import wandb

        if self._sends_samples and (shown := list(map(readable, rows))):
            table = wandb.Table(columns=list(shown[0]), data=[list(row.values()) for row in shown])
            self._run.log({"step": step, "samples": table})

    def close(self) -> None:
        self._run.finish()
