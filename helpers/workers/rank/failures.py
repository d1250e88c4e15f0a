"""Describing an exception in a rank, with the likely fix."""

import re
import time
import traceback

from helpers.usercode import ownership, source
from helpers.workers.messages import Failed

_ADVICE = {
    "default process group twice": (
        "launch has already called init_process_group. Remove your own call."
    ),
    "Expected to have finished reduction": (
        "A parameter got no gradient in the step before. Remove or freeze it, or pass "
        "find_unused_parameters=True to DDP."
    ),
    "Expected more than 1 value per channel": (
        "This rank gave BatchNorm a single sample. Pass drop_last=True to the DataLoader, or "
        "choose another per-device batch."
    ),
    "'get_ipython' is not defined": (
        "A rank is a plain Python process, so %magics and !commands do not work in it. "
        "Run them in a cell, outside the function."
    ),
    "is not defined": "If another cell defines that name, run it before this one.",
    "EOF when reading a line": (
        "A rank has no keyboard. Call input() in the cell, and pass the answer to launch."
    ),
}
_MISSING_ARGUMENTS = (
    "launch(fn, a, b) calls fn(a, b). Unlike mp.spawn, it does not pass the rank: use "
    "dist.get_rank() and dist.get_world_size() inside the function."
)
_LOST_PEER = ("gloo/transport", "gloo\\transport", "Connection closed by peer", "Connection reset")


def describe(error: BaseException) -> Failed:
    """Turn an exception into the message for the caller, with its traceback and the likely fix."""
    when, where = time.monotonic(), source.name_origin(error)
    if isinstance(error, SystemExit):
        what = f"called sys.exit({'' if error.code is None else repr(error.code)})"
    else:
        what = "failed"
    lines = [f"{what} {where}".strip(), source.format_traceback(error), _advice(error)]
    reason = f"{type(error).__name__}: {error}".removesuffix(": ")
    lost_a_peer = isinstance(error, RuntimeError) and any(t in str(error) for t in _LOST_PEER)
    places = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    place = next((place for place in reversed(places) if ownership.is_users(place[0])), None)
    return Failed(when, lost_a_peer, "\n".join(filter(None, lines)), reason, place=place)


def _advice(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return "Use `return` to end a rank, and let every rank return after the same collectives."
    # With no line of the user's in the traceback, it was our own call of the function that failed.
    if re.search(r"missing \d+ required positional", str(error)) and not source.name_origin(error):
        return _MISSING_ARGUMENTS
    known = (advice for text, advice in _ADVICE.items() if text in str(error))
    return next(known, "The other ranks were stopped. Fix the error and run the cell again.")
