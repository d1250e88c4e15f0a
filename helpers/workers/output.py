"""Showing what ranks print, in the same order on every run."""

import sys
from collections import deque

HEAD, TAIL = 500, 20  # Lines shown from the start and from the end of each rank's output.
WIDTH = 10_000
_BANNER = "[Gloo] Rank "  # Some versions of gloo greet each new group.


class _Transcript:
    """One rank's lines. The first HEAD of them are shown at once if `live`, or else kept."""

    def __init__(self, rank: int, live: bool) -> None:
        self.rank, self.live = rank, live
        self.unfinished: dict[str, str] = {}
        self.count = 0
        self.head: list[tuple[str, str]] = []
        self.tail: deque[tuple[str, str]] = deque(maxlen=TAIL)

    def write(self, stream: str, text: str) -> None:
        *lines, rest = (self.unfinished.get(stream, "") + text).split("\n")
        self.unfinished[stream] = rest[rest.rfind("\r", 0, -1) + 1 :][: WIDTH + 1]
        for line in lines:
            self._add(stream, line)

    def _add(self, stream: str, line: str) -> None:
        line = line.rstrip("\r").rpartition("\r")[2]
        if stream == "raw" and line.startswith(_BANNER):
            return
        if len(line) > WIDTH:
            line = f"{line[:WIDTH]} ... (line cut)"
        self.count += 1
        if self.count > HEAD:
            self.tail.append((stream, line))
        elif self.live:
            self._show(stream, line)
        else:
            self.head.append((stream, line))

    def close(self) -> None:
        for stream, rest in self.unfinished.items():
            if rest:
                self._add(stream, rest)
        hidden = self.count - HEAD - TAIL
        gap = [("stdout", f"... {hidden:,} of {self.count:,} lines not shown ...")]
        for stream, line in (*self.head, *(gap if hidden > 0 else []), *self.tail):
            self._show(stream, line)

    def _show(self, stream: str, line: str) -> None:
        target = sys.stderr if stream == "stderr" else sys.stdout
        target.write(f"[rank {self.rank}] {line}".rstrip() + "\n")
        if self.live:
            target.flush()


class OrderedOutput:
    """Rank 0's lines appear live. The others' follow at the end, in rank order."""

    def __init__(self, world_size: int) -> None:
        self._transcripts = [_Transcript(rank, live=rank == 0) for rank in range(world_size)]

    def write(self, rank: int, stream: str, text: str) -> None:
        self._transcripts[rank].write(stream, text)

    def close(self) -> None:
        for transcript in self._transcripts:
            transcript.close()
