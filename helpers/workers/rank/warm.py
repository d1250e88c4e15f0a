"""A spawned gloo rank that serves one launch after another."""

import contextvars
import dataclasses
import gc
import os
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

import numpy.random
import torch

from helpers.processes.trees import has_children
from helpers.workers import startup
from helpers.workers.messages import END_OF_RAW_OUTPUT, ResetDone, Returned, Start
from helpers.workers.rank.listener import Listener
from helpers.workers.rank.main import run_job
from helpers.workers.rank.reuse.baseline import Baseline
from helpers.workers.rank.reuse.torch_state import COMMON_MODULES
from helpers.workers.rank.warm_up import warm_up


def run(inbox: int, outbox: int, libraries: tuple[str, ...]) -> NoReturn:
    """Serve launches until the caller ends this process, with a reset after each."""
    try:
        _serve(inbox, outbox, libraries)
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    finally:
        os._exit(1)


def _serve(inbox: int, outbox: int, libraries: tuple[str, ...]) -> None:
    startup.import_all([*COMMON_MODULES, *libraries])
    torch.seed()
    numpy.random.seed()  # The first seeding changes the generator's object, and not just its state.
    warm_up(backward=True)
    os.chdir(sys.prefix)  # Windows cannot delete or rename a folder that an idle rank is in.
    raw_output = os.dup(2)  # The user's code may point descriptor 2 elsewhere.
    listener = Listener(inbox, outbox)
    restore = _record_baseline(listener)
    listener.start()
    gc.freeze()
    while True:
        _serve_launch(listener, raw_output)
        listener.orders.get()  # `Reset`, which comes once every rank has returned.
        listener.caller.send(ResetDone(contextvars.copy_context().run(restore)))


def _record_baseline(listener: Listener) -> Callable[[], str]:
    """Return the function that resets this rank. A rank that has no baseline serves one launch."""
    try:
        return Baseline(leave_out=[listener, listener.orders]).restore
    except Exception as error:  # It reads many private names, and any of them may have gone.
        gc.enable()
        problem = f"recording its state failed with {error!r}"
        return lambda: problem


def _serve_launch(listener: Listener, raw_output: int) -> None:
    start = listener.orders.get()
    assert isinstance(start, Start)
    # NumPy and `decimal` keep their options in context variables, which end with this context.
    outcome = contextvars.copy_context().run(run_job, start, listener)
    if isinstance(outcome, Returned):
        # Those must stop when the launch ends, and only ending this process stops them.
        left_running = len(sys._current_frames()) > 2 or has_children()
        outcome = dataclasses.replace(outcome, reusable=not left_running)
        os.write(raw_output, END_OF_RAW_OUTPUT.encode())
    listener.caller.send(outcome)
