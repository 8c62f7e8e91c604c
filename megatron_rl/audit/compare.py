"""Whether two checkpoints, or two runs step by step, hold the same state."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_rl.audit.state import CheckpointState, Digests
from megatron_rl.audit.stored import UnreadableError, leaves, slabs
from megatron_rl.checkpoint.manifest import MANIFEST
from megatron_rl.checkpoint.store import TRACKER, TRAIL_MARK, TRAINER_META
from megatron_rl.errors import InputError
from megatron_rl.util.text import excerpt

_ARGUMENTS = ("settings", "args")
_OF_A_LAYOUT = ("trainer.layout", "rng_state", "rerun_state_machine")
_VOCABULARY = ("word_embeddings.weight", "output_layer.weight")
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
Finding = dict[str, Any]


@dataclass(frozen=True)
class Tolerance:
    """For floats. Without any, they must be equal to the bit."""

    atol: float = 0.0
    rtol: float = 0.0


@dataclass
class StateComparison:
    tolerance: Tolerance
    digests: Digests
    differences: list[Finding] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)
    compared: list[str] = field(default_factory=list)
    unpaired: list[str] = field(default_factory=list)

    def add(self, a: Path, b: Path) -> None:
        """Two checkpoints or two runs."""
        runs = [_checkpoints(path) for path in (a, b)]
        if runs[0] is None and runs[1] is None:
            self._add_checkpoints(a, b, f"{a.name} and {b.name}")
        elif runs[0] is None or runs[1] is None:
            raise InputError(f"give two checkpoints or two runs, not one of each ({a}, {b})")
        else:
            self._add_runs((a, b), runs[0], runs[1])

    def _add_runs(self, roots: tuple[Path, Path], a: dict[str, Path], b: dict[str, Path]) -> None:
        are_trails = all(any((f / TRAIL_MARK).exists() for f in run.values()) for run in (a, b))
        # A run that was loaded from another's checkpoint has none from before that.
        starts = [
            min(run) for run in (a, b) if "settings.load" in CheckpointState(run[min(run)]).values
        ]
        for name in sorted(a | b):
            if name in a and name in b:
                self._add_checkpoints(a[name], b[name], name)
            elif (are_trails and name >= max(starts, default="")) or name == max(a | b):
                self._note(name, [(name, {"detail": f"is missing from {roots[name in a]}"})])
            else:  # Runs may save at different steps.
                self.unpaired.append(str((a | b)[name]))
        self.digests.add(root / name for root in roots for name in (TRACKER, TRAINER_META))
        self._note(None, self._values(*map(_counters, roots)))

    def _add_checkpoints(self, first: Path, second: Path, label: str) -> None:
        a, b = CheckpointState(first), CheckpointState(second)
        self.digests.add(path for pair in zip(a.paths, b.paths, strict=False) for path in pair)
        self.digests.add(a.paths + b.paths)
        self.compared.append(label)
        across_layouts = a.layout != b.layout
        left_out = _ARGUMENTS + (_OF_A_LAYOUT if across_layouts else ())
        values, tensors = (
            [self._without(left_out, getattr(state, kind)) for state in (a, b)]
            for kind in ("values", "tensors")
        )
        self._note(label, [(k, {"detail": v}) for s in (a, b) for k, v in s.problems.items()])
        self._note(label, self._values(*values))
        self._note(label, _one_sided(*tensors))
        for key in sorted(tensors[0].keys() & tensors[1].keys()):
            if finding := self._tensors(key, a, b, across_layouts):
                self._note(label, [(key, finding)])

    def _without(self, parts: tuple[str, ...], items: dict[str, Any]) -> dict[str, Any]:
        for part in parts:
            if any(key.startswith(part) for key in items):
                self._exclude(part)
        return {key: value for key, value in items.items() if not key.startswith(parts)}

    def _exclude(self, part: str) -> None:
        if part not in self.excluded:
            self.excluded.append(part)

    def _note(self, label: str | None, findings: Iterable[tuple[str, Finding]]) -> None:
        self.differences += [{"key": key, "checkpoint": label, **rest} for key, rest in findings]

    def _values(self, a: dict[str, Any], b: dict[str, Any]) -> Iterator[tuple[str, Finding]]:
        yield from _one_sided(a, b)
        for key, x in a.items():
            y = b.get(key, x)
            if isinstance(x, Tensor) and isinstance(y, Tensor):
                finding = _other_form((x.shape, x.dtype), (y.shape, y.dtype))
                finding = finding or _measure([(x.contiguous(), y.contiguous())], self.tolerance)
            else:
                finding = _scalars(x, y, self.tolerance if "log_probs" in key else Tolerance())
            if finding:
                yield key, finding

    def _tensors(
        self, key: str, a: CheckpointState, b: CheckpointState, across_layouts: bool
    ) -> Finding | None:
        (left, name), (right, _) = a.tensors[key], b.tensors[key]
        (shape, dtype), (other, other_dtype) = left.form(name), right.form(name)
        is_padded = across_layouts and key.endswith(_VOCABULARY) and "args.__class__" in a.values
        if is_padded and shape != other and shape[1:] == other[1:]:
            shape = other = min(shape, other)  # Megatron-LM pads the vocabulary to suit TP.
            self._exclude(f"{key}[{shape[0]}:]")
        pairs = ((left.read(name, slab), right.read(name, slab)) for slab in slabs(shape))
        try:
            forms = _other_form((shape, dtype), (other, other_dtype))
            return forms or _measure(pairs, self.tolerance)
        except UnreadableError as error:
            return {"detail": str(error)}


def _checkpoints(path: Path) -> dict[str, Path] | None:
    """A run's, by name. None if the path is itself a checkpoint."""
    if (path / MANIFEST).exists() or (path / ".metadata").exists():
        return None
    found = {f.name: f for f in [*path.glob("iter_*"), path / "release"] if f.is_dir()}
    if not found:
        raise InputError(f"{path} is neither a torch_dist checkpoint nor a run that has any")
    return found


def _counters(root: Path) -> dict[str, Any]:
    counters: dict[str, Any] = {}
    for name in (TRACKER, TRAINER_META):
        if (root / name).is_file():
            text = (root / name).read_text(errors="replace").strip()
            try:
                counters.update(leaves(name, json.loads(text)))
            except (ValueError, RecursionError):
                counters[name] = text
    return counters


def _one_sided(a: dict[str, Any], b: dict[str, Any]) -> Iterator[tuple[str, Finding]]:
    for key in sorted(a.keys() ^ b.keys()):
        yield key, {"detail": f"is missing from {'B' if key in a else 'A'}"}


def _other_form(a: tuple[Any, torch.dtype], b: tuple[Any, torch.dtype]) -> Finding | None:
    if a == b:
        return None
    return {"detail": f"is {a[1]} {tuple(a[0])} in A, and {b[1]} {tuple(b[0])} in B"}


def _scalars(x: Any, y: Any, tolerance: Tolerance) -> Finding | None:
    if isinstance(x, float) and isinstance(y, float):
        if not (math.isfinite(x) and math.isfinite(y)):
            return {"detail": f"is not finite: {x} in A, and {y} in B"}
        if abs(x - y) <= tolerance.atol + tolerance.rtol * abs(y):
            return None
    elif not isinstance(x, Tensor) and not isinstance(y, Tensor) and x == y:
        return None
    return {"detail": f"is {excerpt(repr(x), 60)} in A, and {excerpt(repr(y), 60)} in B"}


def _measure(pairs: Iterable[tuple[Tensor, Tensor]], tolerance: Tolerance) -> Finding | None:
    elements = differing = not_finite = 0
    largest = 0.0
    for x, y in pairs:
        elements += x.numel()
        bits = [tensor.flatten().view(_BITS[x.itemsize]).numpy() for tensor in (x, y)]
        differs = bits[0] != bits[1]
        is_float = x.is_floating_point()
        if not differs.any() and (not is_float or x.sum().isfinite()):
            continue
        x, y = x.flatten().double(), y.flatten().double()
        is_finite = x.isfinite() & y.isfinite()
        not_finite += int((~is_finite).sum())
        gaps = (x - y).abs().where(is_finite, 0)
        largest = max(largest, float(gaps.max()))
        if is_float and tolerance != Tolerance():
            differs = (gaps > tolerance.atol + tolerance.rtol * y.abs()).numpy()
        differing += int(differs.sum())
    if not (differing or not_finite):
        return None
    detail = f"{differing:,} of {elements:,} elements differ, by up to {largest:.3g}"
    return {
        "detail": f"{not_finite:,} elements are not finite; {detail}" if not_finite else detail,
        "elements": elements,
        "differing": differing,
        "not_finite": not_finite,
        "max_abs_difference": largest,
    }
