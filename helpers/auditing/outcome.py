"""Launching an audit's runs, and collecting what they found and what they could not check."""

import io
import logging
import re
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from helpers.emulation.cpu_as_cuda import cpu_as_cuda
from helpers.findings.codes import Finding, not_checked
from helpers.guards import switch
from helpers.guards.guarding import explain_error, guarded
from helpers.workers.errors import CollectiveError, WorkerError
from helpers.workers.launcher import launch

T = TypeVar("T")
RUN_FAILED = WorkerError, CollectiveError


class CannotCheck(Exception):
    """A check cannot be made. The message says why, to follow "Not checked: the gradient gap:"."""


@dataclass
class Outcome:
    """What the checks of one audit have found so far, and what they had to leave out."""

    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # What the figures assume.

    def skip(self, what: str, why: str) -> None:
        self.unchecked.append(not_checked(what, why))

    @contextmanager
    def checking(self, what: str) -> Iterator[None]:
        """If the block cannot finish, list `what` as not checked, and go on."""
        try:
            yield
        except (CannotCheck, *RUN_FAILED) as error:
            self.skip(what, short_reason(error))


def on_ranks(ranks: int, probe: Callable[..., T], *args: Any, quiet: bool = True) -> list[T]:
    """Launch `probe(*args)`, with the user's `.cuda()` calls going to the CPU.

    The step runs many times, so what it prints or logs is shown only if `quiet` is False.
    """
    call = partial(_with_pretend_cuda, ranks, probe, *args)
    return _launch_guarded(partial(_quietly, call) if quiet else call, ranks)


def on_one_rank(probe: Callable[..., T], *args: Any, quiet: bool = True) -> T:
    return on_ranks(1, probe, *args, quiet=quiet)[0]


def predict_in_a_rank(predict: Callable[..., T], *args: Any) -> T:
    """Launch a prediction. It brings its own stand-in for CUDA, which keeps autocast on."""
    return _launch_guarded(partial(_quietly, partial(predict, *args)), 1)[0]


def _launch_guarded(call: Callable[[], T], ranks: int) -> list[T]:
    """Run `call` in ranks that each guard themselves, and note here what they skipped."""
    guard = switch.current()
    with switch.unguarded():  # `launch` has files and processes of its own.
        results, skipped = zip(*launch(_guarded, call, world_size=ranks), strict=True)
    if guard:
        guard.skipped += [entry for own in skipped for entry in own]
    return list(results)


def _guarded(call: Callable[[], T]) -> tuple[T, list[tuple[switch.Kind, str]]]:
    with guarded() as guard:
        try:
            return call(), guard.skipped
        except Exception as error:
            if advice := explain_error(error):
                raise RuntimeError(f"{advice} The error was {error!r}") from error
            raise


def _with_pretend_cuda(devices: int, probe: Callable[..., T], *args: Any) -> T:
    with cpu_as_cuda(devices):
        return probe(*args)


def _quietly(call: Callable[[], T]) -> T:
    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            return call()
    finally:
        logging.disable(logging.NOTSET)


def short_reason(error: Exception) -> str:
    """Fit an error into a paragraph. Some of DDP's run to a whole page."""
    reason = getattr(error, "reason", "") or str(error)
    if "Original Traceback" in reason:  # DataParallel quotes a replica's error, frames and all.
        reason = re.split(r"\n  .*\n(?! )", reason)[-1]
    return textwrap.shorten(reason, 500, placeholder=" ...")
