"""What `rehearse`, `fit` and `trace` share: their arguments, and the file of `--json`."""

import argparse
import json
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from helpers.labbook.working_copy import write_whole

# Each command's report has all of these keys, in every version.
_KEYS = {
    "rehearse": {"devices", "global_batch", "findings", "unchecked"},
    "trace": {"bottleneck", "slow_rank", "ranks", "findings", "unchecked"},
    "fit": {"fits", "peak_allocated", "peak_reserved", "largest_batch"},
}


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", metavar="FILE", type=Path, help="also write the report here")


def add_script_arguments(parser: argparse.ArgumentParser, exit_codes: str) -> None:
    """Add the arguments of a command that runs a user's script."""
    parser.epilog = (
        f"Options after the script's name go to the script. The exit code is {exit_codes}. This "
        "runs the script as you, and is not a sandbox."
    )
    add_json_argument(parser)
    add = parser.add_argument
    add("--verbose", action="store_true", help="also show the script's output and traceback")
    add("-m", "--module", action="store_true", help="the script is a module, as for python -m")
    add("script", help="a Python file, as you would give it to torchrun or python")
    add("arguments", nargs=argparse.REMAINDER, help="the script's own")


@contextmanager
def sigterm_as_ctrl_c() -> Iterator[None]:
    """Make SIGTERM raise `KeyboardInterrupt`, so that the command still cleans up."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def check_destination(path: Path, command: str) -> None:
    """Refuse a `--json` file that holds anything but an earlier report of the same command.

    With its file name forgotten, `--json train.py config.yaml` must not replace the script.
    """
    if not path.parent.is_dir():
        raise ValueError(f"the folder of --json, {path.parent}, does not exist")
    if not path.is_dir() and not (path.is_file() and path.stat().st_size):
        return
    try:
        keys = json.loads(path.read_bytes()).keys()
    except (ValueError, AttributeError, OSError):
        keys = set()
    if not _KEYS[command] <= keys:
        raise ValueError(f"--json would replace {path}, which is not a report of `{command}`")


def write_report(path: Path, text: str) -> None:
    """Replace the report whole, or not at all, as on a full disk."""
    if path.exists() and not path.is_file():  # Such as /dev/stdout.
        path.write_text(text + "\n", "utf-8")
    else:
        write_whole(path.resolve(), (text + "\n").encode())
