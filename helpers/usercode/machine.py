"""How much memory this process may still use."""

import contextlib
from pathlib import Path

import psutil

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For cgroups of version 2 and 1: the folder, the limit, the use, and its part that is only cache.
_LAYOUTS = [
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]


def free_memory() -> int:
    """Return the free bytes. A container or a Slurm job may allow less than the machine has."""
    free = psutil.virtual_memory().available
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    groups = {Path(line.split(":", 2)[2].lstrip("/")) for line in lines}
    for group in {above for own in groups for above in (own, *own.parents)}:
        for top, limit, used, cache in _LAYOUTS:
            folder = CGROUPS / top / group
            with contextlib.suppress(OSError, ValueError):  # With no limit, the file says "max".
                left = int((folder / limit).read_text()) - int((folder / used).read_text())
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                free = min(free, left + int(counts.get(cache, 0)))
    return max(0, free)
