"""Putting a whole process, or one block of a notebook, under the guards."""

import atexit
import contextvars
import functools
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from helpers.guards import commands, files, kernel, libraries, network, real_files, switch, trackers
from helpers.guards.switch import Guard, Kind, RefusedError, Stock, Use
from helpers.usercode import ownership

_guards: set[Guard] = set()  # Those that some code still runs under.


def guard_process(
    scratch: Path,
    landlock: bool,
    on_skip: Callable[[Kind, str], None] = lambda kind, what: None,
    on_use: Callable[[Use, str], None] = lambda use, path: None,
) -> Guard:
    """Guard this process, and all that it starts, until it ends.

    Several processes may share `scratch`, and then see each other's files. Whoever made the folder
    calls `real_files.keep_downloads` on it afterwards, and removes it.

    Args:
        scratch: An existing folder, with its links resolved. Every write goes there.
        landlock: Whether Linux shall refuse native code's writes. See `kernel.has_landlock`.
        on_skip: Hears of each command or request that was not run.
        on_use: Hears what is done with each path.
    """
    guard = Guard(scratch, on_skip, on_use)
    temporary = scratch / "t"  # A socket's path in it may have only about 100 letters.
    temporary.mkdir(exist_ok=True)
    sys.dont_write_bytecode, tempfile.tempdir = True, str(temporary)
    _multiprocessing_settings()["tempdir"] = str(temporary)  # For DataLoader workers' sockets.
    os.environ.update(dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(temporary)), **trackers.SWITCHES)
    sys.meta_path.append(trackers.MissingTrackers())
    kernel.allow_writes_only_in(scratch, landlock)
    _hold(guard)
    switch.process_guard = guard
    return guard


@contextmanager
def guarded() -> Iterator[Guard]:
    """Guard a block, and the threads and processes that it starts. Other threads write normally.

    A block inside another shares its guard. Call `launch` outside it, or under `unguarded`.
    """
    if outer := switch.current():
        yield outer
        return
    guard = Guard(real_files.make_scratch())
    (guard.scratch / "t").mkdir()
    folder, wrote_no_bytecode = os.getcwd(), sys.dont_write_bytecode
    try:
        _hold(guard)
        sys.dont_write_bytecode = True
        with switch.under(guard):
            yield guard
    finally:
        sys.dont_write_bytecode = wrote_no_bytecode
        if Path.cwd().is_relative_to(guard.scratch):
            os.chdir(folder)
        _release(guard)


def prepare_for_forks() -> None:
    """Search the imported modules for functions to wrap now, so that no fork has to do it again."""
    # It takes each fork a quarter of a second, since touching an object copies its page.
    # No scratch folder is made: a server can outlive the temporary folder that it was given.
    with switch.lock:
        _wrap_everything()
        switch.turn_on()
        if not _guards:
            switch.turn_off()


def describe_skipped(guard: Guard) -> list[str]:
    """Say what was not run, in one sentence for each command or request."""
    return [
        f"The {kind} `{what}` was skipped, since it may change something."
        for kind, what in dict.fromkeys(guard.skipped)
    ]


def explain_error(error: BaseException) -> str | None:
    """Say how a guard or a stand-in may have caused `error`. None if nothing points to one."""
    guard = switch.current()
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    text = " ".join(map(str, causes))
    if any(isinstance(cause, RefusedError) for cause in causes):
        return (
            "Batch Lab's guards stopped this, since they could not send it to the scratch folder. "
            "It is no fault in your code. Turn that output off for this run."
        )
    if re.search(r"(?i)permission denied|read-?only (database|file)|operation not permitted", text):
        return (
            "Batch Lab's guards may be the cause: they refuse writes that they cannot send to the "
            "scratch folder. Turn this output off, or put it under tempfile.gettempdir()."
        )
    stack = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in stack if ownership.is_users(frame.filename)]
    last = users[-1] if users else traceback.FrameSummary("", 0, "", line="")
    missing = [
        name for name in trackers.TRACKERS if type(sys.modules.get(name)) is trackers.StandIn
    ]
    if re.search("Inert|stand-in", text) or any(
        f"{name}." in (last.line or "") for name in missing
    ):
        what = " or ".join(missing) or "an upload"
        advice = "Install the tracker, or turn it off" if missing else "Turn the upload off"
        return f"Batch Lab's stand-in for {what} is the likely cause. {advice} for this run."
    # The answer to a command or request is usually read on the same line, or just below it.
    file, line = guard.last_skip_at if guard and users else (None, 0)
    if guard and file == last.filename and 0 <= (last.lineno or 0) - line <= 3:
        kind, what = guard.skipped[-1]
        return (
            f"Batch Lab's guards may be the cause: they skipped the {kind} `{what}`, so its answer "
            "was empty. Turn it off for this run."
        )
    return None


def _multiprocessing_settings() -> dict[str, Any]:
    return vars(multiprocessing.current_process())["_config"]


def _hold(guard: Guard) -> None:
    """Count one more block, thread or job under the guard. The first turns the wrappers on."""
    with switch.lock:
        guard.users += 1
        if guard not in _guards:
            _guards.add(guard)
            _wrap_everything()
            switch.turn_on()


def _release(guard: Guard) -> None:
    """Undo one `_hold`. After the last, keep the downloads and remove the scratch folder."""
    with switch.lock:
        guard.users -= 1
        if guard.users:
            return
        _guards.discard(guard)
        if not _guards:
            switch.turn_off()
    if (_multiprocessing_settings().get("tempdir") or "").startswith(str(guard.scratch)):
        del _multiprocessing_settings()["tempdir"]
    real_files.keep_downloads(guard.scratch)
    shutil.rmtree(guard.scratch, ignore_errors=True)


@functools.cache
def _wrap_everything() -> None:
    files.wrap_file_operations()
    switch.wrap_on_import(libraries.NATIVE_FUNCTIONS)
    commands.wrap_commands()
    network.wrap_network()
    switch.wrap_on_import(trackers.TRACKER_FUNCTIONS)
    switch.wrap(threading.Thread, "start", _start_thread)
    switch.wrap(ThreadPoolExecutor, "submit", _submit)
    real_files.remove_abandoned_folders()  # A rank is ended without running its exit handlers.
    atexit.register(_remove_folders_still_in_use)
    sys.addaudithook(_refuse_bypass)  # Python cannot remove one, so there is one for all guards.


def _remove_folders_still_in_use() -> None:
    """Tidy up after blocks that started a thread which never ends."""
    for guard in _guards - {switch.process_guard}:
        with switch.unguarded():
            shutil.rmtree(guard.scratch, ignore_errors=True)


_AUDIT_EVENTS = {
    **dict.fromkeys(files.AUDIT_EVENTS, files.refuse_bypass),
    **dict.fromkeys(commands.AUDIT_EVENTS, commands.refuse_other_ways),
}


def _refuse_bypass(event: str, args: tuple[object, ...]) -> None:
    # Python still calls this as it exits, when it may have set this module's names to None.
    if _guards and event in _AUDIT_EVENTS and (guard := switch.current()):
        _AUDIT_EVENTS[event](guard, event, args)


def _start_thread(guard: Guard, stock: Stock, thread: threading.Thread) -> None:
    """Keep a thread guarded until it ends, since a save in the background can outlast the block."""
    if guard is switch.process_guard or type(thread).__module__.startswith("tqdm"):
        return stock(thread)  # tqdm's monitor writes no file, and never ends.
    run = thread.run

    def run_guarded() -> None:
        try:
            with switch.under(guard):
                run()
        finally:
            _release(guard)

    vars(thread)["run"] = run_guarded
    _hold(guard)
    stock(thread)


def _submit(
    guard: Guard, stock: Stock, pool: object, job: object, /, *args: object, **kwargs: object
) -> object:
    """Guard the job, and not the pool's thread, which may serve the notebook before and after."""
    context = contextvars.copy_context()
    with switch.unguarded():
        future = stock(pool, context.run, job, *args, **kwargs)
    _hold(guard)
    future.add_done_callback(lambda _: _release(guard))
    return future
