"""Explaining a rank that failed: what happened, at which line, and the likely fix."""

import re
import signal
import time
import traceback
from pathlib import Path

from helpers.usercode import ownership, source
from helpers.workers.messages import Call, Failed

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
_CRASH_ADVICE = "The fault is in compiled code. Try that line in a plain cell."
# Windows has no signals for a crash. The exit code is the error's NTSTATUS value.
_FIRST_WINDOWS_CRASH = 0xC0000000
_WINDOWS_CRASHES = {
    0xC0000005: "an access violation",
    0xC0000017: "too little memory",
    0xC00000FD: "a stack overflow",
    0xC0000409: "an abort",
}


def describe(error: BaseException) -> Failed:
    """In a rank: describe an exception, with its traceback."""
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


def describe_exit(exit_code: int | None, crash_log: str, last: Call | None, when: float) -> Failed:
    """In the caller: describe a process that ended without sending a result or an error."""
    how, advice = _how_it_ended(exit_code)
    # After a crash, `faulthandler` has written the stack there, with the innermost frame first.
    log = Path(crash_log).read_text(errors="replace") if Path(crash_log).exists() else ""
    frames = re.findall(r'File "(.*)", line (\d+) in (.*)', log)
    where = source.name_innermost((file, int(line), name) for file, line, name in frames)
    if not where and last:
        where = f"after {last} {last.where}"
    return Failed(when, False, f"{how} {where}".strip() + f"\n{advice}", death=how)


def _how_it_ended(exit_code: int | None) -> tuple[str, str]:
    if exit_code is None:
        return "closed its pipe to the caller", "Close only the files that you opened."
    if exit_code >= _FIRST_WINDOWS_CRASH:
        name = _WINDOWS_CRASHES.get(exit_code, "an exception")
        return f"crashed with {name} (0x{exit_code:X})", _CRASH_ADVICE
    if exit_code >= 0:
        return f"exited with code {exit_code}", "Use `return` to end a rank."
    name = next((s.name for s in signal.Signals if s == -exit_code), f"signal {-exit_code}")
    if name in ("SIGKILL", "SIGTERM"):
        fix = "If you did not kill it, memory has probably run out: use fewer ranks or less data."
        return f"was killed by {name}", fix
    return f"crashed with {name}", _CRASH_ADVICE
