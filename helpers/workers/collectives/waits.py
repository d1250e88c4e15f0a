"""What a rank's threads are doing: waiting for other ranks, waiting for each other, or working.

The rank's listening thread reads their Python stacks. A thread that is blocked in C shows the
frame that called into C, so that frame's file says what it waits for.
"""

import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType

from helpers.usercode import ownership, source
from helpers.workers.collectives import operators
from helpers.workers.messages import Status

# Code that may block on other ranks from C++: backward(), DDP's own calls, functional collectives.
_COMMUNICATING = (
    *(os.path.join(ownership.TORCH, part) for part in ("distributed", "autograd", "_ops.py")),
    os.path.join(ownership.TORCH, "nn", "parallel"),
    os.path.join(ownership.HELPERS, "workers", "store.py"),
    os.path.dirname(__file__),
)
_WRITING_FILES = os.path.join(ownership.TORCH, "distributed", "checkpoint")
_DISTRIBUTED = os.path.join(ownership.TORCH, "distributed")
_THREAD_POOL = os.path.join("concurrent", "futures", "thread.py")


def make_waits_visible(on_wait: Callable[[object], None]) -> None:
    """Give each `wait()` a frame in this file, which tells it apart from a rank that sleeps."""

    def visible(stock: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(stock)
        def wait(request: object, *args: object, **kwargs: object) -> object:
            on_wait(request)
            return stock(request, *args, **kwargs)

        return wait

    for waitable in operators.WAITABLE:
        waitable.wait = visible(waitable.wait)


def status() -> Status:
    """Describe every thread but the one that asks."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    threads = {thread.ident: thread for thread in threading.enumerate()}
    main = threading.main_thread()
    main_frame = frames[main.ident or 0]
    communicating = [frame for frame in frames.values() if _communicates(frame)]
    working = [
        threads[ident].name
        for ident, frame in frames.items()
        if ident in threads and ident != main.ident and _can_still_act(threads[ident], frame)
    ]
    main_working = not _communicates(main_frame) and not _waits_for_a_thread(main_frame)
    shown = main_frame
    if communicating and _waits_for_a_thread(main_frame):
        shown = communicating[0]  # Its line, and not the `join`, is what explains the wait.
    return Status(
        where=source.name_frame(shown),
        communicating=bool(communicating),
        in_wait=any(frame.f_code.co_filename == __file__ for frame in communicating),
        working_threads=tuple(working),
        main_thread_working=main_working,
        cpu_seconds=time.process_time() - time.thread_time(),  # Answering costs a little too.
        when=time.monotonic(),
    )


def _communicates(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return file.startswith(_COMMUNICATING) and not file.startswith(_WRITING_FILES)


def _waits_for_a_thread(frame: FrameType) -> bool:
    """Return whether the frame waits, with no time limit, for something that a thread must do.

    That is a join, an event, a queue or a future.
    """
    if frame.f_code.co_filename != threading.__file__:
        return False
    return frame.f_locals.get("timeout", 0) in (None, -1)


def _can_still_act(thread: threading.Thread, frame: FrameType) -> bool:
    """Return whether this thread might yet issue a collective."""
    # Libraries keep threads, such as tqdm's monitor, that never communicate. Those don't count.
    if _communicates(frame) or _waits_for_a_thread(frame):
        return False
    if isinstance(thread, threading.Timer) or not thread.daemon and not _idle_in_a_pool(frame):
        return True
    files = [outer.f_code.co_filename for outer, _ in traceback.walk_stack(frame)]
    return any(ownership.is_users(file) or file.startswith(_DISTRIBUTED) for file in files)


def _idle_in_a_pool(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_worker" and frame.f_code.co_filename.endswith(_THREAD_POOL)
