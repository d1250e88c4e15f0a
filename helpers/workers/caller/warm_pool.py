"""The spawned gloo ranks that wait for the next launch, since a new Python takes seconds."""

import atexit
import logging
import os
import threading
import time

from helpers import versions
from helpers.workers.caller.process import SpawnedRank, stop_all
from helpers.workers.startup import preloaded_modules, startup_environment

IDLE_SECONDS = 180.0
MOST_IDLE = 8
_RESET_SECONDS = 15  # A reset takes a tenth of a second, unless the launch left something stuck.

_log = logging.getLogger(__name__)


def reuse_is_on() -> bool:
    """Return whether spawned ranks are kept for the next launch."""
    # Resetting a rank depends on the insides of Python and PyTorch, so only tested ones do it.
    wanted = os.environ.get("BATCHLAB_REUSE") != "0"
    return wanted and not WarmPool.broken and not versions.untested()


def turn_reuse_off() -> None:
    """Stop the idle ranks, and turn reuse off for the rest of this process."""
    WarmPool.broken = True
    for each in pool, _preloading_pool:
        each.close()


class WarmPool:
    """Keeps idle ranks between launches, and replaces those that could not be reset.

    One thread, the keeper, looks after the idle ranks. Any other use of them stops it first.

    A process keeps its rank's number for life, or PyTorch's flight recorder would warn.
    """

    broken = False  # A warm rank has died while it started, so no more are tried.

    def __init__(self) -> None:
        self.idle: list[SpawnedRank] = []
        self.problems: list[str] = []  # Why ranks of the latest launch could not be reset.
        self.libraries: tuple[str, ...] = ()  # What its ranks preload.
        self._keeper: threading.Thread | None = None
        self._stop_asked = threading.Event()
        self._owner = os.getpid()

    def take(self, count: int) -> list[SpawnedRank]:
        """Hand out the ranks from 0 up to `count`. Some may still be starting."""
        self._stop_keeper()
        self.libraries = tuple(sorted({*self.libraries, *preloaded_modules.get()}))
        needed = startup_environment(), self.libraries
        alive = [process for process in self.idle if process.is_alive()]
        self._keep_only([p for p in alive if p.started_with == needed])
        self._start_missing(count)
        taken = sorted((p for p in self.idle if p.rank < count), key=lambda process: process.rank)
        self.idle = [process for process in self.idle if process.rank >= count]
        self._start_keeper([], wanted=0)
        return taken

    def give_back(self, resetting: list[SpawnedRank], wanted: int) -> None:
        """Keep those that reset cleanly, and start new ones until there are `wanted`."""
        self._stop_keeper()
        self.problems = []
        self._start_keeper(resetting, wanted)

    def prepare(self, count: int) -> None:
        """Start ranks in the background until there are `count`."""
        self.take(0)
        self.give_back([], count)

    def settle(self) -> None:
        """Wait until every rank of the latest launch is idle, or has been stopped."""
        self._stop_keeper()
        self._start_keeper([], wanted=0)

    def close(self) -> None:
        self._stop_keeper()
        self._keep_only([])

    def _start_keeper(self, resetting: list[SpawnedRank], wanted: int) -> None:
        self._stop_asked.clear()
        self._keeper = threading.Thread(
            target=self._run_keeper, args=(resetting, wanted), name="warm-ranks", daemon=True
        )
        self._keeper.start()
        atexit.unregister(self.close)
        atexit.register(self.close)

    def _stop_keeper(self) -> None:
        if self._owner != os.getpid():  # This process is a fork, and the ranks are its parent's.
            self.idle, self._keeper, self._owner = [], None, os.getpid()
        if self._keeper:
            self._stop_asked.set()
            self._keeper.join()
            self._keeper = None

    def _keep_only(self, kept: list[SpawnedRank]) -> None:
        stop_all([process for process in self.idle if process not in kept])
        self.idle = kept

    def _start_missing(self, count: int) -> None:
        for rank in sorted(set(range(count)) - {process.rank for process in self.idle}):
            self.idle.append(SpawnedRank(rank, warm=True, libraries=self.libraries))

    def _run_keeper(self, resetting: list[SpawnedRank], wanted: int) -> None:
        self._await_resets(resetting)
        self._start_missing(min(wanted, MOST_IDLE) if reuse_is_on() else 0)
        while self.idle:
            oldest = min(process.idle_since for process in self.idle)
            if self._stop_asked.wait(oldest + IDLE_SECONDS - time.monotonic()):
                return
            self._keep_only([process for process in self.idle if process.idle_since > oldest])

    def _await_resets(self, resetting: list[SpawnedRank]) -> None:
        deadline = time.monotonic() + _RESET_SECONDS
        clean = []
        for process in resetting:
            if problem := process.reset_problem(deadline):
                _log.debug("A warm rank is replaced: %s.", problem)
                self.problems.append(problem)
            else:
                process.idle_since = time.monotonic()
                clean.append(process)
        others, self.idle = self.idle, resetting + self.idle
        self._keep_only([process for process in clean + others if process.rank < MOST_IDLE])


pool, _preloading_pool = WarmPool(), WarmPool()


def current_pool() -> WarmPool:
    """Return the pool for this launch. Ranks that preload libraries have one of their own."""
    return _preloading_pool if preloaded_modules.get() else pool
