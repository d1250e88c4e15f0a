"""On Linux, importing a script's libraries once, and forking every rank of every run from there.

Importing PyTorch and transformers takes each rank longer than its steps do. The server has pretend
CUDA and the watchers in place before it imports anything, so libraries see what they would see in a
new process. It never runs the user's own code: each child guards itself first.
"""

import ast
import contextlib
import gc
import os
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NoReturn

import numpy.random
import torch

from helpers.guards.guarding import prepare_for_forks
from helpers.processes import forking
from helpers.rehearsal import setup
from helpers.rehearsal.events import Plan
from helpers.rehearsal.spares import keep_spares
from helpers.usercode import ownership, scripts

# These take long to import, and can be forked afterwards.
_FORKABLE = {"accelerate", "datasets", "diffusers", "lightning", "matplotlib", "pandas", "peft"}
_FORKABLE |= {"pytorch_lightning", "scipy", "seaborn", "sklearn", "timm", "torch", "torchmetrics"}
_FORKABLE |= {"torchvision", "transformers", "trl"}


@dataclass(frozen=True)
class Request:
    """One process of a run."""

    plan: Plan
    command: list[str]
    environment: dict[str, str]


def serve() -> NoReturn:
    forking.serve(_run, before_fork=_import_libraries)


def _import_libraries(request: Request) -> None:
    """Put the watchers in place, and then import the script's slow libraries."""
    if setup.is_watching():  # An earlier request has done this.
        return
    setup.watch(request.plan)
    script = Path(request.command[0])
    folder = Path.cwd() if request.plan.module else script.resolve().parent
    for statement in _library_imports(script, folder, set()):
        if statement is None:
            break
        with contextlib.suppress(Exception):  # The script meets the error itself.
            exec(ast.unparse(statement), {})
    prepare_for_forks()
    gc.freeze()  # The collector then leaves these objects alone, and their pages stay shared.
    gc.enable()


def _library_imports(file: Path, folder: Path, seen: set[Path]) -> Iterator[ast.stmt | None]:
    """Yield the imports at the top level of a file, and of the user's files that it imports.

    None means "stop here": the script may set a variable that a later import reads.
    """
    seen.add(file)
    try:
        statements = ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return
    for statement in statements:
        if isinstance(statement, ast.Import):
            imports = {alias.name: ast.Import([alias]) for alias in statement.names}
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            imports = {statement.module: statement}  # type: ignore[dict-item]
        else:
            if _may_change_imports(statement):
                yield None
            continue
        for name, single in imports.items():
            package, path = name.partition(".")[0], folder.joinpath(*name.split("."))
            spec = PathFinder.find_spec(package, [str(folder), *sys.path])
            if package in _FORKABLE and spec and ownership.is_library(spec.origin or ""):
                yield single
            for own in (path.with_suffix(".py"), path / "__init__.py"):
                if own.is_file() and own not in seen:
                    yield from _library_imports(own, folder, seen)


def _may_change_imports(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return False
    text = ast.unparse(statement)
    return any(word in text for word in ("environ", "putenv", "dotenv", "sys.path"))


def _run(request: Request) -> NoReturn:
    os.environ.update(request.environment)
    if "RANK" not in os.environ:  # The script may then spawn its own ranks.
        keep_spares(request.plan.devices, partial(_start_up_as_a_spare, request))
    _start_up(request.plan)
    setup.run_script(request.command)


def _start_up_as_a_spare(request: Request) -> None:
    _start_up(request.plan)
    scripts.import_from_beside(request.command[0], request.plan.module)


def _start_up(plan: Plan) -> None:
    """Give a fork what a new Python would have: its own random numbers, threads and guards."""
    torch.default_generator.seed()
    numpy.random.seed()
    random.seed()
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", 1)))
    # Lightning reads the rank as it is imported, to know where `rank_zero_only` may run.
    if module := sys.modules.get("lightning_utilities.core.rank_zero"):
        module.rank_zero_only.rank = int(os.environ.get("RANK", 0))
    setup.set_up(plan)
