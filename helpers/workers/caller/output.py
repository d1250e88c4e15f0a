"""Showing what ranks print and display, in the same order on every run."""

import sys
from collections import deque

from helpers.workers.bars import kernel_display
from helpers.workers.messages import Displayed, Printed, Stream

HEAD, TAIL = 500, 20  # Lines shown from the start and from the end of each rank's output.
WIDTH = 10_000
_BANNER = "[Gloo] Rank "  # Some versions of gloo print this line for each new group.


class RankOutput:
    """One rank's lines. Rank 0's first HEAD lines are shown at once, and all others by `close`."""

    def __init__(self, rank: int) -> None:
        self.rank, self.live = rank, rank == 0
        self.unfinished: dict[Stream, str] = {}
        self.count = 0
        self.head: list[Printed | Displayed] = []
        self.tail: deque[Printed | Displayed] = deque(maxlen=TAIL)

    def write(self, message: Printed | Displayed) -> None:
        if isinstance(message, Displayed):
            self._add(message)
            return
        *lines, rest = (self.unfinished.get(message.stream, "") + message.text).split("\n")
        # A bar that redraws itself with "\r" never ends its line. Keep only its latest state.
        self.unfinished[message.stream] = rest[rest.rfind("\r", 0, -1) + 1 :][: WIDTH + 1]
        for line in lines:
            self._add_line(message.stream, line)

    def _add_line(self, stream: Stream, line: str) -> None:
        line = line.rstrip("\r").rpartition("\r")[2]
        if stream == "raw" and line.startswith(_BANNER):
            return
        if len(line) > WIDTH:
            line = f"{line[:WIDTH]} ... (line cut)"
        self._add(Printed(stream, line))

    def _add(self, item: Printed | Displayed) -> None:
        self.count += 1
        if self.count > HEAD:
            self.tail.append(item)
        elif self.live:
            self._show(item)
        else:
            self.head.append(item)

    def close(self) -> None:
        for stream, rest in self.unfinished.items():
            if rest:
                self._add_line(stream, rest)
        for item in self.head:
            self._show(item)
        if (hidden := self.count - HEAD - TAIL) > 0:
            self._show(Printed("stdout", f"... {hidden:,} of {self.count:,} lines not shown ..."))
        for item in self.tail:
            self._show(item)

    def _show(self, item: Printed | Displayed) -> None:
        if isinstance(item, Displayed):
            self._display(item.data)
            return
        target = sys.stderr if item.stream == "stderr" else sys.stdout
        target.write(f"[rank {self.rank}] {item.text}".rstrip() + "\n")
        if self.live:
            target.flush()

    def _display(self, data: dict[str, object]) -> None:
        if set(data) != {"text/plain"} and (display := kernel_display()):
            self._show(Printed("stdout", ""))
            display(data, raw=True)
        else:
            for line in str(data.get("text/plain", "")).splitlines():
                self._show(Printed("stdout", line))
