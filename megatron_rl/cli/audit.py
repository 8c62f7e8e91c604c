"""`megatron-rl audit`: checks what a run left on disk, without Megatron."""

import argparse
import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_rl.cli.quiet import silence_libraries
from megatron_rl.config.parser import Parser, explained
from megatron_rl.config.settings import non_negative
from megatron_rl.errors import InputError
from megatron_rl.util.text import counted, printable

if TYPE_CHECKING:
    from megatron_rl.audit.state import Digests

FORMAT_VERSION = 1
_SHOWN = 30
_COLUMNS = {
    "updates": ("updates", "d"),
    "mixed groups": ("mixed_groups", "d"),
    "staleness": ("max_staleness", "d"),
    "policy norm": ("policy_grad_norm", ".4g"),
    "clipped norm": ("clipped_grad_norm", ".4g"),
    "recovered": ("recovered_grad_norm", ".4g"),
    "fresh moments": ("fresh_moment_share", ".1%"),
    "weights changed": ("weights_changed_share", ".2%"),
}
_CRITIC_COLUMNS = {"critic's norm": ("critic_recovered_grad_norm", ".4g")}
Report = dict[str, Any]


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    silence_libraries()
    import torch

    from megatron_rl.audit.state import Digests

    torch.set_num_threads(1)  # The other cores hash.
    with closing(Digests()) as digests:
        report = args.check(args, digests)
        if args.json:
            print(
                json.dumps({"format_version": FORMAT_VERSION, **report, "sha256": digests.result()})
            )
        else:
            print("\n".join(map(printable, args.describe(report))))
    return 0 if report["passed"] else 1


def _parser() -> Parser:
    parser = Parser(prog="megatron-rl audit", description="Check what a run left on disk.")
    commands = parser.add_subparsers(required=True, metavar="{compare,updates}")
    compare = commands.add_parser("compare", help="are two checkpoints, or two runs, the same?")
    compare.add_argument("run", type=Path, metavar="A")
    compare.add_argument("against", type=Path, metavar="B")
    compare.set_defaults(check=_compare, describe=_describe_comparison)
    updates = commands.add_parser("updates", help="which steps' updates came from the rewards?")
    updates.add_argument("run", type=Path, metavar="RUN", help="trained with --audit-trail")
    updates.add_argument("--against", type=Path, metavar="RUN2", help="must be equal, and pass too")
    updates.set_defaults(check=_updates, describe=_describe_updates)
    number: dict[str, Any] = {"type": explained(non_negative), "default": 0.0, "metavar": "N"}
    for command in (compare, updates):
        command.add_argument("--atol", "--tolerance", help="allowed between floats (0)", **number)
        command.add_argument("--rtol", help="and this share of the second one's size (0)", **number)
        command.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def _compare(args: argparse.Namespace, digests: "Digests") -> Report:
    from megatron_rl.audit.compare import StateComparison, Tolerance
    from megatron_rl.audit.state import NOT_STATE

    comparison = StateComparison(Tolerance(args.atol, args.rtol), digests)
    comparison.add(args.run, args.against)
    return {
        **dict.fromkeys(["passed", "equal"], not comparison.differences),
        "differences": comparison.differences,
        "excluded": comparison.excluded,
        "not_state": NOT_STATE,
        "compared": comparison.compared,
        "unpaired": comparison.unpaired,
        "tolerance": vars(comparison.tolerance),
    }


def _updates(args: argparse.Namespace, digests: "Digests") -> Report:
    from megatron_rl.audit.trail import Trail
    from megatron_rl.audit.verdicts import CRITIC_ONLY, INCONSISTENT

    if (args.atol or args.rtol) and not args.against:
        raise InputError("--atol and --rtol are for the comparison with --against")
    roots = [args.run, args.against] if args.against else [args.run]
    reports: list[Report] = []
    for root, trail in [(root, Trail(root, digests)) for root in roots]:
        steps = trail.steps()
        wanted = trail.wanted_verdict
        useful = [step["step"] for step in steps if step["verdict"] == wanted]
        share = "critic_" * (wanted == CRITIC_ONLY) + "masters_changed_share"
        has_moved = any(step["verdict"] == wanted and step["evidence"].get(share) for step in steps)
        passed = has_moved and all(step["verdict"] != INCONSISTENT for step in steps)
        reports.append({"run": str(root), "passed": passed, "useful_steps": useful, "steps": steps})
    report = reports[0]
    if args.against:
        report |= {"against": reports[1], "comparison": _compare(args, digests)}
        report["passed"] &= reports[1]["passed"] and report["comparison"]["equal"]
    return report


def _describe_comparison(report: Report) -> Iterator[str]:
    differences = report["differences"]
    for item in differences[:_SHOWN]:
        yield f"{item['checkpoint'] or 'run'}: {item['key']}: {item['detail']}"
    if len(differences) > _SHOWN:
        yield f"... and {len(differences) - _SHOWN:,} more; --json lists all"
    for folder in report["unpaired"]:
        yield f"not compared, as only one run saved it: {folder}"
    yield f"excluded: {', '.join(report['excluded']) or 'nothing'}"
    within = ", ".join(f"{name} {size:g}" for name, size in report["tolerance"].items() if size)
    verdict = f"equal {f'within {within}' if within else 'to the bit'}"
    if differences:
        verdict = f"NOT EQUAL: {counted(len(differences), 'difference')}"
    yield f"{verdict}, in {counted(len(report['compared']), 'pair')} of checkpoints"


def _describe_updates(report: Report) -> Iterator[str]:
    for run in filter(None, (report, report.get("against"))):
        yield f"{run['run']}, with weights in {run['steps'][0]['evidence']['precision']}"
        has_critic = any("critic_updates" in step["evidence"] for step in run["steps"])
        columns = _COLUMNS | (_CRITIC_COLUMNS if has_critic else {})
        yield "  ".join(["  step", *columns, "verdict"])
        for step in run["steps"]:
            cells = [
                (
                    "-" if (value := step["evidence"].get(key)) is None else format(value, form)
                ).rjust(len(title))
                for title, (key, form) in columns.items()
            ]
            yield "  ".join([f"{step['step']:>6}", *cells, step["verdict"]])
            yield from (f"{'':8}{problem}" for problem in step["problems"])
        yield f"useful: {len(run['useful_steps'])} of {counted(len(run['steps']), 'step')}"
        if (
            run["useful_steps"]
            and not any(s["problems"] for s in run["steps"])
            and not run["passed"]
        ):
            yield "but none of them moved a weight; is the learning rate 0?"
        yield ""
    if "comparison" in report:
        yield from _describe_comparison(report["comparison"])
    yield "passed" if report["passed"] else "FAILED"
