"""`batchlab rehearse`."""

import argparse
import signal
from pathlib import Path

from helpers.cli._reports import check_destination, write_report

HELP = "run a training script for GPUs on CPU ranks, and compare it with one device"
INCOMPLETE = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Options after the script's name go to the script. The exit code is 1 for an error or a "
        f"warning, and otherwise {INCOMPLETE} if the rehearsal was incomplete. This runs the "
        "script as you, and is not a sandbox."
    )
    add = parser.add_argument
    add("--devices", metavar="N", type=int, default=2, help="GPUs to pretend (default 2)")
    add("--steps", metavar="K", type=int, default=6, help="optimizer steps to run (default 6)")
    add("--timeout", metavar="SECONDS", type=float, default=600, help="time limit (default 600)")
    add(
        "--resume-with",
        metavar="ARGUMENTS",
        help='what makes it resume, with {} for its checkpoint, as in --resume-with="--resume {}"',
    )
    add("--resume-devices", metavar="N", type=int, help="GPUs to resume on (default: the same)")
    add("--json", metavar="FILE", type=Path, help="also write the report here")
    add("--verbose", action="store_true", help="also show the script's output and traceback")
    add(
        "-m",
        "--module",
        action="store_true",
        help="the script is a module's name, as for python -m",
    )
    add("script", help="a Python file, as you would give it to torchrun or python")
    add("arguments", nargs=argparse.REMAINDER, help="the script's own")


def run(options: argparse.Namespace) -> int:
    if options.json:
        check_destination(options.json, "rehearse")
    from helpers.rehearsal.rehearsing import rehearse

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # Report, and clean up.
    try:
        names = "devices", "steps", "timeout", "module", "resume_with", "resume_devices"
        settings = {name: getattr(options, name) for name in names}
        report = rehearse(options.script, *options.arguments, **settings)
    finally:
        signal.signal(signal.SIGTERM, before)
    if options.verbose:
        print(report.output, report.traceback, sep="\n", end="\n\n")
    print(report)
    if options.json:
        write_report(options.json, report.to_json())
    if any(found.severity != "note" for found in report.findings):
        return 1
    return 0 if report.complete else INCOMPLETE
