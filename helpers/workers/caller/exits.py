"""Explaining a rank whose process ended without sending a result or an error."""

import re
import signal
from pathlib import Path

from helpers.usercode import source
from helpers.workers.messages import Call, Failed

_CRASH_ADVICE = "The fault is in compiled code. Try that line in a plain cell."
# Windows has no signals for a crash. The exit code is the error's NTSTATUS value.
_FIRST_WINDOWS_CRASH = 0xC0000000
_WINDOWS_CRASHES = {
    0xC0000005: "an access violation",
    0xC0000017: "too little memory",
    0xC00000FD: "a stack overflow",
    0xC0000409: "an abort",
}


def describe_exit(exit_code: int | None, crash_log: str, last: Call | None, when: float) -> Failed:
    """Say how and where the process ended, and what to do."""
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
