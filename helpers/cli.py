"""The `batchlab` command. Each subcommand imports what it needs, so `doctor` runs in any state."""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

FIRST_LESSON = "notebooks/00_start_here.ipynb"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="batchlab", description="The Batch Lab course.")
    commands = parser.add_subparsers(dest="command", required=True)

    start = commands.add_parser(
        "start",
        help="copy the course to a folder and open it",
        epilog="Files that are there already are kept. Further options go to JupyterLab.",
    )
    start.add_argument("folder", metavar="DIR", type=Path, nargs="?", default=Path("batchlab"))
    start.add_argument("--no-open", action="store_true", help="only copy")

    commands.add_parser("doctor", help="look for the usual troubles with this installation")

    grade = commands.add_parser(
        "grade", help="grade handed-in labs", epilog="This runs the learners' code, as you."
    )
    grade.add_argument("folder", metavar="DIR", type=Path)
    grade.add_argument("--csv", metavar="FILE", type=Path, help="also write the grades here")
    grade.add_argument(
        "--timeout", metavar="SECONDS", type=float, default=120, help="for each cell (default 120)"
    )

    options, further = parser.parse_known_args(arguments)
    if further and options.command != "start":
        parser.error(f"unrecognized arguments: {' '.join(further)}")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")  # A learner's name may not suit the console.
    try:
        if options.command == "start":
            return _start(options.folder, None if options.no_open else further)
        if options.command == "grade":
            return _grade(options.folder, options.csv, options.timeout)
        from helpers.doctor import examine

        return examine()
    except (ValueError, OSError) as error:
        print(f"batchlab {options.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _start(folder: Path, lab_options: list[str] | None) -> int:
    from helpers.labbook.material import copy_course

    copied, kept = copy_course(folder)
    print(f"Copied {copied} files to {folder}, and kept {kept} that were there.", flush=True)
    if lab_options is None:
        return 0
    command = [sys.executable, "-m", "jupyterlab", "--ip=localhost"]
    command += [f"--LabApp.default_url=/lab/tree/{FIRST_LESSON}", *lab_options]
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ.get("PATH", "")
    os.chdir(folder)
    if os.name != "nt":
        os.execv(command[0], command)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is JupyterLab's to answer.
    return subprocess.call(command)


def _grade(folder: Path, csv: Path | None, seconds: float) -> int:
    from helpers.labbook.grading import handins, results, running

    if not 0 < seconds < float("inf"):
        raise ValueError(f"--timeout must be a positive number of seconds, not {seconds}")
    if csv:
        results.check_destination(csv)
    found, grades = handins.find_hand_ins(folder), []
    for number, hand_in in enumerate(found, 1):
        file = handins.tidy(hand_in.path.relative_to(folder).as_posix())
        print(f"[{number}/{len(found)}] {file!r}", file=sys.stderr, flush=True)
        grades += running.grade_hand_in(hand_in, file, seconds)
    grades = results.complete(grades)
    print(results.table(grades))
    if csv:
        results.write_csv(grades, csv)
    return 0


if __name__ == "__main__":
    sys.exit(main())
