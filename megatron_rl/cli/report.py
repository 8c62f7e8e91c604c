"""`megatron-rl report`: one HTML page from the folders of runs, without torch."""

from collections.abc import Sequence
from pathlib import Path

from megatron_rl.config.parser import Parser, explained
from megatron_rl.config.settings import whole_number
from megatron_rl.errors import InputError
from megatron_rl.util.files import atomic_write, check_writable
from megatron_rl.util.text import counted, printable


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        prog="megatron-rl report",
        description="Write one HTML page that shows a run, or compares several. It works offline.",
    )
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="a run's --save, finished or running"
    )
    parser.add_argument(
        "-o", "--output", required=True, type=Path, metavar="FILE.html", help="the page to write"
    )
    parser.add_argument(
        "--sample-steps",
        nargs="+",
        type=explained(whole_number),
        default=[],
        metavar="STEP",
        help="where not all samples fit, take these steps' first, and keep their texts whole",
    )
    args = parser.parse_intermixed_args(argv)
    _check_output(args.output)

    from megatron_rl.report.folder import read_runs
    from megatron_rl.report.page import build_page

    runs = read_runs(args.runs)
    page = build_page(runs, args.sample_steps)
    with atomic_write(args.output) as file:
        file.write(page.html)
    for run, ending in zip(runs, page.endings, strict=True):
        print(printable(f"{run.name}: {ending.headline}"))
        for line in (*ending.message.splitlines()[:1], *ending.findings):
            print(printable(f"  {line}"))
    for note in page.notes:
        print(printable(f"note: {note}"))
    size = f"{len(page.html) / 1e6:.1f} MB"
    print(printable(f"Wrote {args.output} ({counted(len(runs), 'run')}, {size})"))
    return 0


def _check_output(path: Path) -> None:
    """No file that a run writes ends in .html, so this also keeps the page from replacing one."""
    if path.is_dir():
        raise InputError(f"-o: {path} is a folder; name a file, such as {path / 'report.html'}")
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"-o: {path} must end in .html, so that it replaces no file of a run")
    check_writable(path.parent, "-o")
