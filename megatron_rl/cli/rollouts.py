"""`megatron-rl rollouts`: reads recordings, without Megatron."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

from megatron_rl.cli.quiet import silence_libraries
from megatron_rl.config import ReplayConfig
from megatron_rl.config.parser import Parser, explained
from megatron_rl.config.settings import fraction, whole_number
from megatron_rl.errors import InputError
from megatron_rl.rows.messages import reasoning_of
from megatron_rl.samples import FAILURE_KEY, Sample, has_failed, is_unscorable
from megatron_rl.util.text import counted, excerpt, lacking_scores, printable


def main(argv: Sequence[str]) -> int:
    parser = Parser(prog="megatron-rl rollouts", description="Read or compare recordings.")
    commands = parser.add_subparsers(required=True, metavar="{show,compare}")

    show = commands.add_parser("show", help="print a recording's metadata and samples")
    show.add_argument("file", metavar="FILE")
    show.add_argument("--limit", type=explained(whole_number), default=8, help="samples (8)")
    show.add_argument("--sample", type=explained(whole_number), help="print this one whole")
    show.set_defaults(run=_show)

    compare = commands.add_parser("compare", help="compare two, sample by sample")
    compare.add_argument("a", metavar="A")
    compare.add_argument("b", metavar="B")
    compare.add_argument(
        "--min-match-ratio",
        "--ci-inject-rollout-data-min-match-ratio",
        type=explained(fraction),
        default=ReplayConfig.ci_inject_rollout_data_min_match_ratio,
        metavar="N",
        help="the mean match must be above this; 1 means identical (%(default)s)",
    )
    compare.add_argument("--json", action="store_true", help="print one JSON object")
    compare.set_defaults(run=_compare)

    args = parser.parse_args(argv)
    silence_libraries()
    return args.run(args)


def _show(args: argparse.Namespace) -> int:
    from megatron_rl.replay.recording import read_part

    records, metadata = read_part(Path(args.file))
    samples = [record.info for record in records.values()]
    if args.sample is not None:
        if args.sample >= len(samples):
            raise InputError(f"--sample {args.sample}: {args.file} has {len(samples)}, from 0")
        for segment in records[args.sample].samples():
            for name, value in vars(segment).items():
                if name != "messages":
                    print(printable(f"{name}: {value}"))
            print(*_turns(segment, sys.maxsize), sep="\n", end="\n" if segment.messages else "")
        return 0

    groups = counted(len({sample.group_index for sample in samples}), "group")
    rewards = [sample.reward for sample in samples if sample.reward is not None]
    mean = f", mean reward {fmean(rewards):.3f}" if rewards else ""
    failed, unscored = sum(map(has_failed, samples)), sum(map(is_unscorable, samples))
    print(f"{counted(len(samples), 'sample')} in {groups}{mean}{lacking_scores(failed, unscored)}")
    for key, value in metadata.items():
        print(excerpt(f"{key}: {value}", 300))
    for place in range(len(samples))[: args.limit]:
        sample, *_ = segments = records[place].samples()
        print(
            f"\nsample {place}: group {sample.group_index}, reward {sample.reward}, "
            f"{counted(len(sample.response_tokens), 'token')}, finish {sample.finish_reason}"
        )
        # Before format 3, only an episode kept its cause.
        if cause := sample.failure or sample.metadata.get(FAILURE_KEY):
            print(f"  {excerpt(sample.outcome or 'failed')}: {excerpt(cause, 400)}")
        print(*_episode(segments) if sample.messages else _exchange(sample), sep="\n")
    if len(samples) > args.limit:
        print(f"\n{len(samples) - args.limit} more; see --limit and --sample")
    return 0


def _exchange(sample: Sample) -> Iterator[str]:
    yield f"  prompt:   {excerpt(sample.prompt or sample.prompt_tokens, 200)}"
    yield f"  response: {excerpt(sample.response or sample.response_tokens, 400)}"


def _episode(segments: Sequence[Sample]) -> Iterator[str]:
    for segment in segments:
        trained = counted(sum(segment.loss_mask or ()), "token")
        name = f"segment {segment.segment}" if len(segments) > 1 else "episode"
        use = "sampled" if segment.reward is None else "trained on"
        yield f"  {name}, with {trained} {use} in the turns marked *"
        yield from _turns(segment, 400)


def _turns(segment: Sample, limit: int) -> Iterator[str]:
    for message in segment.messages or ():
        is_sampled = message["role"] == "assistant" and message.get("loss", True)
        parts = [f"(thinking) {reasoning_of(message)}"] if reasoning_of(message) else []
        parts += [message["content"]] if message.get("content") else []
        if calls := message.get("tool_calls"):
            parts += [
                f"(call) {_call(call)}" for call in (calls if type(calls) is list else [calls])
            ]
        for place, part in enumerate(parts or [""]):
            role = "" if place else f"{excerpt(message['role'], 20)}:"
            yield f"  {'*' if is_sampled else ' '} {role:<10} {excerpt(part, limit)}"


def _call(call: object) -> str:
    match call:
        case {"function": {"name": name, "arguments": arguments}}:
            return f"{name} {json.dumps(arguments, ensure_ascii=False, default=str)}"
    return str(call)


def _compare(args: argparse.Namespace) -> int:
    from megatron_rl.replay.comparison import RolloutComparison
    from megatron_rl.replay.provenance import differing_settings
    from megatron_rl.replay.recording import load_rollouts

    (a, a_metadata), (b, b_metadata) = load_rollouts(args.a), load_rollouts(args.b)
    comparison, names = RolloutComparison.of(a, b), ("in A", "in B")
    mismatch = comparison.mismatch_of_inputs(names)
    settings = list(differing_settings(a_metadata, b_metadata).values())
    passed = mismatch is None and comparison.passes(args.min_match_ratio)
    if args.json:
        result = {
            "passed": passed,
            "mean_match": comparison.mean_match,
            "min_match": comparison.min_match,
            "input_mismatch": mismatch,
            "differing_settings": settings,
            "samples": [asdict(sample) for sample in comparison.samples],
        }
        print(json.dumps(result))
    else:
        print(
            f"{'passed' if passed else 'FAILED'}: mean match {comparison.mean_match:.4f} "
            f"(threshold {args.min_match_ratio}), least {comparison.min_match:.4f}"
        )
        if settings:
            print(f"The settings differ: {'; '.join(settings)}")
        for line in [mismatch] if mismatch else comparison.worst_samples(names):
            print(line)
    return 0 if passed else 1
