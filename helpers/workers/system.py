"""What differs between operating systems."""

import os
import sys

from helpers.workers.messages import Job

START_METHOD = "BATCHLAB_START_METHOD"


def start_method(backend: str) -> str:
    """Return "fork" for gloo ranks on Linux, and otherwise "spawn".

    Windows cannot fork, and on macOS, or with CUDA, forking is not safe.
    """
    chosen = os.environ.get(START_METHOD, "")
    if chosen not in ("", "spawn"):
        raise ValueError(f"{START_METHOD} must be 'spawn' or unset, not {chosen!r}")
    return "fork" if sys.platform == "linux" and backend == "gloo" and not chosen else "spawn"


def crash_log(job: Job, rank: int) -> str:
    """Return the file to which a rank writes its stack if it crashes."""
    return os.path.join(job.scratch, f"crash-{rank}.txt")
