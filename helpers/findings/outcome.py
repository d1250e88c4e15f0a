"""What the checks of one report have found, and what they could not check."""

import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from helpers.findings.codes import Finding, not_checked
from helpers.workers.errors import CollectiveError, WorkerError

RUN_FAILED = WorkerError, CollectiveError


class CannotCheck(Exception):
    """A check cannot be made. The message says why, to follow "Not checked: the gradient:"."""


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # What the figures assume.

    def skip(self, what: str, why: str) -> None:
        """List `what` as not checked."""
        self.unchecked.append(not_checked(what, why))

    @contextmanager
    def checking(self, what: str) -> Iterator[None]:
        """Run a check. If it cannot finish, list `what` as not checked, and go on."""
        try:
            yield
        except (CannotCheck, *RUN_FAILED) as error:
            self.skip(what, short_reason(error))


def short_reason(error: Exception) -> str:
    """Fit an error into a paragraph. Some of DDP's run to a whole page."""
    reason = getattr(error, "reason", "") or str(error)
    if "Original Traceback" in reason:  # DataParallel quotes a replica's error, frames and all.
        reason = re.split(r"\n  .*\n(?! )", reason)[-1]
    return textwrap.shorten(reason, 500, placeholder=" ...")
