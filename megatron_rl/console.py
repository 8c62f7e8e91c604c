"""What a person sees: a progress bar on a terminal, and plain lines in a log."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from statistics import fmean

from tqdm import tqdm

from megatron_rl.record import Record
from megatron_rl.rollout.evaluation import ScoredSet
from megatron_rl.rows.messages import is_trained
from megatron_rl.samples import Sample, as_messages
from megatron_rl.util.secrets import masked
from megatron_rl.util.text import counted, excerpt, lacking_scores, printable

_RECENT_STEPS = 20
_TASK = re.compile(r"task/([\w.-]+)/reward/mean")
_SHARES_WITHOUT_SCORE = {
    "failed {:.1%}": "rollout/failed_ratio",
    "unscored {:.1%}": "rollout/unscored_ratio",
}


class Console:
    def __init__(self, steps: int, *, enabled: bool) -> None:
        self._steps = steps
        self._enabled = enabled
        self._bar: tqdm | None = None
        self._step_seconds: list[float] = []

    def show_facts(self, facts: Iterable[tuple[str, str]]) -> None:
        for name, fact in facts:
            self._print(printable(f"{name + ':':<9} {fact}"))

    def note(self, text: str) -> None:
        self.show_facts([("note", text)])

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._enabled and "time/step" in metrics:
            self._show_progress(step, metrics)
        scores = [
            f"{k} {v:.3f}{_lacking_in(k, metrics)}"
            for k, v in metrics.items()
            if k.startswith("eval/") and ("/mean@" in k or k.endswith("/loss"))
        ]
        if scores:
            self._print(f"step {step}/{self._steps}  {'  '.join(scores)}")

    def show_results(self, first: Mapping[str, ScoredSet], last: Mapping[str, ScoredSet]) -> None:
        self.close()
        if not last:
            return
        for name, scored in last.items():
            shown = [first[name], scored] if first[name] is not scored else [scored]
            groups = len(scored.table.groups())
            is_binary = set(scored.table.rewards()) <= {0, 1, None}
            scores = ", ".join(map(_result, shown))
            self._print(
                f"\n{'Accuracy' if is_binary else 'Mean reward'} on "
                f"{counted(groups, 'held-out prompt')} ({name}): {scores}"
            )
            for place, example in enumerate(scored.examples):
                self._print(f"\n  {_question(example.info)}")
                for evaluation in shown:
                    answer = evaluation.examples[place]
                    self._print(
                        f"    {_when(evaluation)}, reward {answer.info.reward}: {_response(answer)}"
                    )
        self._print("")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _show_progress(self, step: int, metrics: Mapping[str, float]) -> None:
        self._step_seconds = [*self._step_seconds[-_RECENT_STEPS:], metrics["time/step"]]
        left = tqdm.format_interval(fmean(self._step_seconds) * (self._steps - step))
        columns = {
            "reward {:.3f}": "rollout/reward/mean",
            **{
                f"{found[1]} {{:.2f}}": found[0] for found in map(_TASK.fullmatch, metrics) if found
            },
            **_SHARES_WITHOUT_SCORE,
            "length {:.0f}": "rollout/response_length/mean",
            "KL to teacher {:.3f}": "actor/teacher_kl",
            "grad norm {:.3g}": "actor/grad_norm",
            "value loss {:.3g}": "critic/value_loss",
            "explained {:.2f}": "critic/explained_variance",
            "match {:.3f}": "ci/token_match/mean",
            "log-prob diff {:.2g}": "ci/logprob_diff",
            "{:.1f} s": "time/step",
        }
        metrics = {k: v for k, v in metrics.items() if v or k not in _SHARES_WITHOUT_SCORE.values()}
        if "rollout/response_length/mean" not in metrics:  # The step is supervised.
            columns = {"loss {:.3f}": "actor/loss"} | columns
        figures = [form.format(metrics[key]) for form, key in columns.items() if key in metrics]
        status = "  ".join([*figures, f"{left} left"])
        if not sys.stdout.isatty():
            self._print(f"step {step}/{self._steps}  {status}")
            return
        if self._bar is None:
            form = "step {n}/{total} |{bar}| {desc}"
            self._bar = tqdm(
                total=self._steps, file=sys.stdout, bar_format=form, dynamic_ncols=True
            )
        self._bar.n = step
        self._bar.set_description_str(status)

    def _print(self, line: str) -> None:
        if not self._enabled:
            return
        try:
            tqdm.write(masked(line), file=sys.stdout)
            sys.stdout.flush()
        except (OSError, ValueError) as error:  # The reader has left, or the disk is full.
            self._enabled = False
            _discard_stdout(error)


def _discard_stdout(error: Exception) -> None:
    """Later prints, and the flush at exit, would fail too."""
    with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
    with suppress(OSError, ValueError):
        print(f"note: cannot write to stdout, and the run goes on ({error})", file=sys.stderr)


def _lacking_in(key: str, metrics: Mapping[str, float]) -> str:
    name = key.partition("/reward/mean@")[0]
    counts = (int(metrics.get(f"{name}/{kind}", 0)) for kind in ("reward_failures", "unscored"))
    return lacking_scores(*counts)


def _result(evaluation: ScoredSet) -> str:
    table = evaluation.table
    lacking = lacking_scores(int(table.has_failed.sum()), int(table.is_unscorable.sum()))
    return f"{table.mean_reward():.2f} {_when(evaluation)}{lacking}"


def _when(evaluation: ScoredSet) -> str:
    return f"after {counted(evaluation.step, 'step')}" if evaluation.step else "before training"


def _question(sample: Sample) -> str:
    asked = as_messages(sample.prompt)
    if not sample.prompt and sample.messages:  # An environment or an agent has written it.
        asked = [message for message in sample.messages if message["role"] == "user"][:1] or asked
    return excerpt(asked[-1]["content"], 200)


def _response(record: Record) -> str:
    """An episode's observations would crowd out its answer."""
    if not (record.info.messages and len(record.response)):
        return excerpt(record.info.response)
    messages = [message for one in record.segments() for message in one.info.messages or ()]
    turns = counted(sum(map(is_trained, messages)), "turn")
    return f"({turns}) {excerpt(messages[-1]['content'])}"
