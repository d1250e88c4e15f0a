"""The program of the fork server (Linux), whose forks become ranks."""

import functools
import resource
import shutil
import sys
from typing import NoReturn

from helpers.processes import forking
from helpers.processes.starting import take_pipes
from helpers.workers.rank import main, shutdown
from helpers.workers.rank.warm_up import warm_up
from helpers.workers.startup import import_all

Request = tuple[tuple[str, ...], str]  # The modules to preload, and the launch's scratch folder.


def serve() -> NoReturn:
    """Fork a rank for each request, until the caller has gone."""
    warm_up(backward=False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A rank that crashes leaves no core file.
    forking.serve(_become_rank, before_fork=_preload, if_abandoned=_remove_scratch)


def _become_rank(_request: Request) -> NoReturn:
    main.run(*take_pipes())


def _preload(request: Request) -> None:
    modules, _ = request
    if modules:
        _import_once(modules)


@functools.cache
def _import_once(modules: tuple[str, ...]) -> None:
    import_all(modules)
    if guarding := sys.modules.get("helpers.guards.guarding"):  # As for `audit` and `rehearse`.
        guarding.prepare_for_forks()
    shutdown.forget_library_exit_handlers()


def _remove_scratch(request: Request) -> None:
    _, scratch = request
    shutil.rmtree(scratch, ignore_errors=True)
