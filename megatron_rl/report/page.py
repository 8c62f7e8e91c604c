"""Puts the page together: the runs' data, the plotting library, and our own scripts and styles."""

import base64
import hashlib
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from plotly.offline import get_plotlyjs

from megatron_rl import __version__
from megatron_rl.metrics.files import SAMPLES_FILE
from megatron_rl.report.curves import charts, points_a_curve, thinning_notes, timing
from megatron_rl.report.ending import RunEnding, ending_of
from megatron_rl.report.folder import Run
from megatron_rl.report.json_io import encode
from megatron_rl.report.sample_choice import ChosenSamples, choose_samples
from megatron_rl.util.secrets import masked_texts

# Samples fill the page up to this size, which leaves room for the notes below 15 MB.
PAGE_BYTES = 14_000_000
_LEAST_SAMPLE_BYTES = 500_000
_SCRIPTS = (
    *("text", "history", "gestures", "plots", "picking", "curves", "timing"),
    *("overview", "settings", "samples", "messages", "main"),
)


@dataclass(frozen=True)
class Page:
    html: bytes
    endings: list[RunEnding]  # One for each run.
    notes: list[str]  # What was left out to keep the page small.


def build_page(runs: Sequence[Run], sample_steps: Collection[int] = ()) -> Page:
    limit = points_a_curve(runs)
    data: dict[str, Any] = {
        "release": __version__,
        "runs": [_run_view(run) for run in runs],
        "charts": charts(runs, limit),
        "curveNotes": thinning_notes(runs, limit),
    }
    before, after = _html_around_data()
    room = max(PAGE_BYTES - len(before) - len(encode(data)) - len(after), _LEAST_SAMPLE_BYTES)
    chosen = _share_room(runs, room, sample_steps)
    endings = [
        ending_of(run, samples.logged[-1][-1] if samples.logged else 0)
        for run, samples in zip(runs, chosen, strict=True)
    ]
    for view, samples, ending in zip(data["runs"], chosen, endings, strict=True):
        view |= {"sampleSteps": masked_texts(samples.steps), "sampleNotes": samples.notes}
        view |= {"loggedSteps": samples.logged, "ending": masked_texts(asdict(ending))}
    notes = [*data["curveNotes"], *(note for samples in chosen for note in samples.notes)]
    return Page(before + encode(data) + after, endings, notes)


def _run_view(run: Run) -> dict[str, Any]:
    return {
        "name": run.name,
        "label": run.label,
        "lastStep": run.last_step,
        "settings": list(run.settings.items()),
        "warnings": masked_texts(run.warnings),
        "timing": timing(run),
    }


def _share_room(runs: Sequence[Run], room: int, steps: Collection[int]) -> list[ChosenSamples]:
    """The runs with the fewest samples choose first, and leave what they do not need."""
    chosen: dict[Path, ChosenSamples] = {}
    for run in sorted(runs, key=_sample_bytes):
        chosen[run.folder] = choose_samples(run, room // (len(runs) - len(chosen)), steps)
        room -= chosen[run.folder].size
    return [chosen[run.folder] for run in runs]


def _sample_bytes(run: Run) -> int:
    path = run.folder / SAMPLES_FILE
    return path.stat().st_size if path.exists() else 0


def _html_around_data() -> tuple[bytes, bytes]:
    library, scripts = get_plotlyjs(), "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    parts = {
        "styles": _asset("page.css"),
        "library": library,
        "scripts": scripts,
        # The browser runs only the scripts that have these hashes.
        "script_hashes": f"{_hash_source(library)} {_hash_source(scripts)}",
    }
    before, after = (
        Template(half).substitute(parts) for half in _asset("page.html").split("$data")
    )
    return before.encode(), after.encode()


def _asset(name: str) -> str:
    return files("megatron_rl.report").joinpath("assets", name).read_text(encoding="utf-8")


def _hash_source(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
