"""`batchlab rehearse`."""

import argparse

from helpers.cli import _shared

HELP = "run a training script for GPUs on CPU ranks, and compare it with one device"
INCOMPLETE = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    exit_codes = (
        f"1 for an error or a warning, and otherwise {INCOMPLETE} if the rehearsal was incomplete"
    )
    _shared.add_script_arguments(parser, exit_codes)


def run(options: argparse.Namespace) -> int:
    if options.json:
        _shared.check_destination(options.json, "rehearse")
    from helpers.rehearsal.rehearsing import rehearse

    names = "devices", "steps", "timeout", "module", "resume_with", "resume_devices"
    settings = {name: getattr(options, name) for name in names}
    with _shared.sigterm_as_ctrl_c():
        report = rehearse(options.script, *options.arguments, **settings)
    if options.verbose:
        print(report.output, report.traceback, sep="\n", end="\n\n")
    print(report)
    if options.json:
        _shared.write_report(options.json, report.to_json())
    if any(found.severity != "note" for found in report.findings):
        return 1
    return 0 if report.complete else INCOMPLETE
