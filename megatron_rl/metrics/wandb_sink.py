"""Weights & Biases, which gets numbers and masked settings, and text only on request."""

import json
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_rl.metrics.sinks import Rows, readable
from megatron_rl.util.files import atomic_write
from megatron_rl.util.keys import derive_seed

ID_FILE = "megatron_rl_wandb.json"
_ID_VERSION = 1
_UPLOAD_SECONDS = 300  # What is left after that stays on disk, for `wandb sync`.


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
    """The id follows from the folder's path, so a copy has its own, and from a salt kept there.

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

    def write_samples(self, step: int, rows: Rows) -> None:
        import wandb

        if self._sends_samples and (shown := list(map(readable, rows))):
            table = wandb.Table(columns=list(shown[0]), data=[list(row.values()) for row in shown])
            self._run.log({"step": step, "samples": table})

    def close(self) -> None:
        self._run.finish()
