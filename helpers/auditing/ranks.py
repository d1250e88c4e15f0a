"""Launching an audit's runs in ranks, where the user's code can change nothing of theirs."""

import io
import logging
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from typing import TypeVar

from helpers.emulation.cpu_as_cuda import cpu_as_cuda
from helpers.guards import switch
from helpers.guards.guarding import explain_error, guarded
from helpers.workers.launcher import launch

T = TypeVar("T")


def on_ranks(ranks: int, probe: Callable[..., T], *args: object, quiet: bool = True) -> list[T]:
    """Launch `probe(*args)`, with the user's `.cuda()` calls going to the CPU.

    The step runs many times, so what it prints or logs is shown only if `quiet` is False.
    """
    call = partial(_with_pretend_cuda, ranks, probe, *args)
    return _launch_guarded(partial(_quietly, call) if quiet else call, ranks)


def on_one_rank(probe: Callable[..., T], *args: object, quiet: bool = True) -> T:
    return on_ranks(1, probe, *args, quiet=quiet)[0]


def predict_in_a_rank(predict: Callable[..., T], *args: object) -> T:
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


def _with_pretend_cuda(devices: int, probe: Callable[..., T], *args: object) -> T:
    with cpu_as_cuda(devices):
        return probe(*args)


def _quietly(call: Callable[[], T]) -> T:
    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            return call()
    finally:
        logging.disable(logging.NOTSET)
