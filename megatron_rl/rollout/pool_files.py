"""The pool of partial rollouts in a checkpoint: one index, and a part for each rank's groups.

A part is a safetensors file of arrays, one of which is JSON that says what the others are. It holds
only what was generated, since a prompt's row can be drawn again.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from megatron_rl.checkpoint.manifest import DamageError
from megatron_rl.engine.turns import SampleLog
from megatron_rl.errors import refuse_newer
from megatron_rl.record import EpisodeResult, Record
from megatron_rl.replay import images
from megatron_rl.rewards.background import ScoredGroup
from megatron_rl.rewards.scores import Score
from megatron_rl.rollout.partial import Carried
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import Sample
from megatron_rl.util.text import excerpt

FORMAT_VERSION = 1
INDEX = "index.json"
_CONTENTS = "contents"
_INFO = (
    *("index", "group_index", "response", "finish_reason", "policy_version"),
    *("messages", "segment", "outcome", "failure"),
)


def write_pool(folder: Path, carried: Carried, settings: Mapping[str, Any], rank: int) -> None:
    folder.mkdir(exist_ok=True)
    if rank == 0:
        index = {
            "format_version": FORMAT_VERSION,
            "settings": settings,
            "born": list(carried.born.items()),
            "replicas": sorted(carried.replicas.items()),
            "returned": carried.returned,
        }
        (folder / INDEX).write_text(json.dumps(index), encoding="utf-8")
    if carried.logs or carried.finished:
        (folder / f"part_{rank:05}.safetensors").write_bytes(save(_PartWriter().arrays(carried)))


def read_index(folder: Path) -> tuple[Carried, dict[str, Any]]:
    """Returns the pool without any group's samples, and the settings that made them."""
    with _refusing_damage(folder / INDEX):
        index = json.loads((folder / INDEX).read_bytes())
        refuse_newer(folder, index["format_version"], FORMAT_VERSION)
        carried = Carried(dict(index["born"]), dict(index["replicas"]), tuple(index["returned"]))
        return carried, index["settings"]


def read_parts(
    folder: Path, carried: Carried, group: Callable[[int], Sequence[Sample]], ranks: Ranks
) -> Carried:
    """Collective. Adds this rank's groups: its own, if the ranks are as many as they were."""
    logs, finished = dict[int, list[SampleLog]](), dict[int, ScoredGroup]()

    def read_own() -> None:
        for path in sorted(folder.glob("part_*.safetensors")):
            with _refusing_damage(path):
                if int(path.stem.removeprefix("part_")) % ranks.size == ranks.rank:
                    reader = _PartReader(load_file(path), group)
                    logs.update(reader.logs())
                    finished.update(reader.finished())

    ranks.agree_on(read_own)
    # A step would wait for ever for a group that no rank has.
    if sorted(ranks.concatenate([*logs, *finished])) != sorted(carried.born):
        raise DamageError(f"{folder} is damaged: its parts do not hold the groups of its index")
    return replace(carried, logs=logs, finished=finished)


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, ValueError, LookupError, TypeError) as error:
        raise DamageError(f"{path} is damaged ({excerpt(repr(error), 160)})") from None


class _PartWriter:
    def __init__(self) -> None:
        self._arrays: dict[str, NDArray[Any]] = {}

    def arrays(self, carried: Carried) -> dict[str, NDArray[Any]]:
        contents = {
            "logs": [(n, list(map(self._log, logs))) for n, logs in sorted(carried.logs.items())],
            "finished": [(n, self._scored(one)) for n, one in sorted(carried.finished.items())],
        }
        text = json.dumps(contents, default=str).encode()
        return self._arrays | {_CONTENTS: np.frombuffer(text, np.uint8)}

    def _log(self, log: SampleLog) -> dict[str, Any]:
        turns = list(map(self._tokens, log.turns))
        return vars(log) | {"turns": turns, "ended": log.ended and self._record(log.ended)}

    def _scored(self, group: ScoredGroup) -> list[dict[str, Any]]:
        return [
            self._record(record) | {"scores": list(map(asdict, scores))}
            for record, scores in zip(*group, strict=True)
        ]

    def _record(self, record: Record) -> dict[str, Any]:
        plain: dict[str, Any] = self._tokens(record) | {
            "info": {name: getattr(record.info, name) for name in _INFO},
            "later": list(map(self._record, record.later)),
        }
        if record.images:
            plain[images.KEY] = images.entries(record.images)
            self._arrays |= {i.digest: np.frombuffer(i.data, np.uint8) for i in record.images}
        if episode := record.episode:
            plain["episode"] = {
                "reward": episode.reward,
                "metadata": episode.metadata,
                "counts": dict(sorted(episode.counts.items())),
                "conversation": episode.conversation and self._record(episode.conversation),
                "fault": episode.fault,
            }
            if episode.answer is not None:
                plain["episode"] |= {
                    "answer": episode.answer,
                    "answers_with_label": episode.answers_with_label,
                    "answer_class": episode.answer_class,
                }
        return plain

    def _tokens(self, record: Record) -> dict[str, Any]:
        return {
            "tokens": self._array(record.tokens),
            "prompt_length": record.prompt_length,
            "columns": {
                name: self._array(values) for name, values in sorted(record.columns.items())
            },
        }

    def _array(self, values: NDArray[Any]) -> str:
        name = str(len(self._arrays))
        self._arrays[name] = np.ascontiguousarray(values)
        return name


class _PartReader:
    def __init__(
        self, arrays: Mapping[str, NDArray[Any]], group: Callable[[int], Sequence[Sample]]
    ) -> None:
        self._arrays, self._group = arrays, group
        self._contents = json.loads(arrays[_CONTENTS].tobytes())

    def logs(self) -> dict[int, list[SampleLog]]:
        return {
            number: [self._log(*pair) for pair in zip(logs, self._group(number), strict=True)]
            for number, logs in self._contents["logs"]
        }

    def finished(self) -> dict[int, ScoredGroup]:
        return {
            number: ScoredGroup(
                [self._sample(*pair) for pair in zip(samples, self._group(number), strict=True)],
                [[Score(**score) for score in sample["scores"]] for sample in samples],
            )
            for number, samples in self._contents["finished"]
        }

    def _log(self, plain: dict[str, Any], row: Sample) -> SampleLog:
        return replace(
            SampleLog(**plain),
            turns=tuple(map(self._tokens, plain["turns"])),
            requests=tuple(plain["requests"]),
            ended=plain["ended"] and self._sample(plain["ended"], row),
        )

    def _sample(self, plain: dict[str, Any], row: Sample) -> Record:
        record, added = self._record(plain, row), {}
        if episode := plain.get("episode"):
            conversation = episode["conversation"] and self._record(episode["conversation"], row)
            result = EpisodeResult(**episode | {"conversation": conversation, "environment": None})
            record, added = replace(record, episode=result), episode["metadata"]
        return record.with_info(label=row.label, metadata={**row.metadata, **added})

    def _record(self, plain: dict[str, Any], row: Sample) -> Record:
        later = tuple(self._record(one, row) for one in plain["later"])
        info = Sample(prompt=row.prompt, task=row.task, images=row.images, **plain["info"])
        shown = images.images_of(plain.get(images.KEY, []), lambda key: self._arrays[key].tobytes())
        return replace(self._tokens(plain), info=info, later=later, images=shown)

    def _tokens(self, plain: dict[str, Any]) -> Record:
        columns = {name: self._arrays[key] for name, key in plain["columns"].items()}
        return Record(self._arrays[plain["tokens"]], plain["prompt_length"], columns)
