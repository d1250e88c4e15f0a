"""Showing what ranks print and display, in the same order on every run."""

import sys
from collections import deque
from typing import Any

from helpers.workers.messages import Displayed, Printed, Stream

HEAD, TAIL = 500, 20  # Lines shown from the start and from the end of each rank's output.
WIDTH = 10_000
_BANNER = "[Gloo] Rank "  # Some versions of gloo print this line for each new group.


class _RankOutput:
    """One rank's lines. The first HEAD of them are shown at once if `live`, or else kept."""

    def __init__(self, rank: int, live: bool) -> None:
        self.rank, self.live = rank, live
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

    def _display(self, data: dict[str, Any]) -> None:
        ipython: Any = sys.modules.get("IPython")
        if set(data) != {"text/plain"} and ipython and hasattr(ipython.get_ipython(), "kernel"):
            self._show(Printed("stdout", ""))
            ipython.display.display(data, raw=True)
        else:
            for line in data.get("text/plain", "").splitlines():
                self._show(Printed("stdout", line))


class OrderedOutput:
    """Shows the ranks' output: rank 0's at once, and the others' at the end, in rank order."""

    def __init__(self, world_size: int) -> None:
        self._outputs = [_RankOutput(rank, live=rank == 0) for rank in range(world_size)]

    def write(self, rank: int, message: Printed | Displayed) -> None:
        self._outputs[rank].write(message)

    def close(self) -> None:
        for output in self._outputs:
            output.close()
