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
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import PathFinder
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import numpy.random
import torch

from helpers.guards.guarding import guarded
from helpers.rehearsal import setup
from helpers.rehearsal.events import Plan
from helpers.usercode import ownership

# These take long to import, and can be forked afterwards.
_FORKABLE = {"accelerate", "datasets", "diffusers", "lightning", "matplotlib", "pandas", "peft"}
_FORKABLE |= {"pytorch_lightning", "scipy", "seaborn", "sklearn", "timm", "torch", "torchmetrics"}
_FORKABLE |= {"torchvision", "transformers", "trl"}


@dataclass(frozen=True)
class Request:
    plan: Plan
    command: list[str]
    environments: list[dict[str, str]]  # One for each process to fork.


def serve() -> NoReturn:
    """Answer each request with the children's ids, and then with (id, exit code) as each ends."""
    caller = Connection(os.dup(0))
    is_ready = False
    with contextlib.suppress(EOFError, OSError):
        while request := caller.recv():
            if not is_ready:
                _import_libraries(request)
                is_ready = True
            pids = [_fork(request, rank, caller) for rank in range(len(request.environments))]
            caller.send(pids)
            for _ in pids:
                pid, status = os.wait()
                caller.send((pid, os.waitstatus_to_exitcode(status)))
    os._exit(0)


def _import_libraries(request: Request) -> None:
    setup.watch(request.plan)
    script = Path(request.command[0])
    folder = Path.cwd() if request.plan.module else script.resolve().parent
    for statement in _library_imports(script, folder, set()):
        if statement is None:
            break
        with contextlib.suppress(Exception):  # The script meets the error itself.
            exec(ast.unparse(statement), {})
    with guarded():  # The guards search each module once. Here, that is once for all ranks.
        pass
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


def _fork(request: Request, rank: int, caller: Connection) -> int:
    if pid := os.fork():
        return pid
    try:
        caller.close()
        os.setsid()  # One signal then reaches its loader's workers too.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        output = os.open(
            request.plan.scratch / f"output-{rank}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600
        )
        for descriptor in (1, 2):
            os.dup2(output, descriptor)
        os.environ.update(request.environments[rank])
        _look_like_a_new_process()
        setup.set_up(request.plan)
        sys.argv = ["", *request.command]
        setup.run_script()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _look_like_a_new_process() -> None:
    torch.default_generator.seed()
    numpy.random.seed()
    random.seed()
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    # Lightning reads the rank as it is imported, to know where `rank_zero_only` may run.
    if module := sys.modules.get("lightning_utilities.core.rank_zero"):
        module.rank_zero_only.rank = int(os.environ.get("RANK", 0))
