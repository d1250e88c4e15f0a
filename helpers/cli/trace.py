"""`batchlab trace`."""

import argparse
from pathlib import Path

from helpers.cli._shared import add_json_argument, check_destination, write_report

HELP = "say where the time of a training step went, from torch.profiler's traces"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Elective 13 has the lines that record a trace, and explains the times."
    add_json_argument(parser)
    add = parser.add_argument
    add("--figure", metavar="FILE", type=Path, help="draw the timeline into this new .png file")
    add("traces", metavar="TRACE", nargs="+", help="a .json, .gz or .zst file, or a folder of them")


def run(options: argparse.Namespace) -> int:
    if options.json:
        check_destination(options.json, "trace")
    if options.figure and (options.figure.exists() or options.figure.suffix != ".png"):
        raise ValueError(f"--figure needs a .png name that is not in use, and not {options.figure}")
    from helpers.timing import read_trace

    report = read_trace(options.traces)
    print(report)
    if options.json:
        write_report(options.json, report.to_json())
    if options.figure:
        from helpers.views import steps

        options.figure.write_bytes(steps(report).png())
    return 0
