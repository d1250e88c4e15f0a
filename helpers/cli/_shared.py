"""What the commands that write a report share."""

import json
from pathlib import Path

from helpers.labbook.working_copy import write_whole

# Each command's report has all of these keys, in every version.
_KEYS = {
    "rehearse": {"devices", "global_batch", "findings", "unchecked"},
    "trace": {"bottleneck", "slow_rank", "ranks", "findings", "unchecked"},
    "fit": {"fits", "peak_allocated", "peak_reserved", "largest_batch"},
}


def check_destination(path: Path, command: str = "rehearse") -> None:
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
