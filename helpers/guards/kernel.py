"""The last line of defence: the kernel refuses writes outside the scratch folder.

It catches native code that no wrapper of ours knows. Linux's Landlock and macOS's sandbox need no
privileges, and child processes inherit them: https://docs.kernel.org/userspace-api/landlock.html
"""

import ctypes
import json
import os
import struct
import sys
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # System calls.
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
# Bit 1 is writing. Bits 4 to 14 are removing, creating, renaming and truncating.
_CHANGES = 0b111_1111_1111_0010


def _system_call(number: int, *args: int | bytes) -> int:
    values = (ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args)
    return ctypes.CDLL(None).syscall(ctypes.c_long(number), *values)


def has_landlock() -> bool:
    """Return whether Linux can refuse all writes for us."""
    # Landlock's version 3, of Linux 6.2, is the first that also covers truncating.
    return sys.platform == "linux" and _system_call(_CREATE_RULESET, 0, 0, _ASK_VERSION) >= 3


def allow_writes_only_in(scratch: Path, with_landlock: bool) -> None:
    """Restrict this thread, and whatever it starts, for good."""
    if sys.platform == "darwin":
        allowed = f'(subpath {json.dumps(str(scratch), ensure_ascii=False)}) (subpath "/dev")'
        profile = f"(version 1) (allow default) (deny file-write*) (allow file-write* {allowed})"
        # In a child this fails, and the parent's sandbox stays.
        ctypes.CDLL(None).sandbox_init(profile.encode(), 0, ctypes.byref(ctypes.c_char_p()))
    if sys.platform != "linux" or not with_landlock:
        return
    ruleset = _system_call(_CREATE_RULESET, struct.pack("=Q", _CHANGES), 8, 0)
    for folder in (scratch, Path("/dev"), Path("/proc")):
        descriptor = os.open(folder, os.O_PATH)
        _system_call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", _CHANGES, descriptor), 0)
        os.close(descriptor)
    ctypes.CDLL(None).prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    _system_call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
