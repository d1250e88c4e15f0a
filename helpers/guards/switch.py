"""Which guard the running code is under, and the wrappers that ask for it.

Each wrapper is made once, and looks up the guard whenever it is called. So a module that keeps one,
by `from os import remove`, is guarded in every later block too, and writes normally in between.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, Literal

from wrapt import register_post_import_hook

from helpers.guards.overlay import Overlay
from helpers.usercode import ownership

Stock = Callable[..., Any]  # A function of Python or of a library, as it was before we wrapped it.
Change = Callable[..., object]  # Runs in its place, and gets the guard, `Stock` and the arguments.
Kind = Literal["command", "request"]
# "write" starts a file anew, "probe" asks whether it is there, and "make" makes a folder.
Use = Literal["write", "read", "probe", "list", "make"]


@dataclass(eq=False)
class Guard:
    """The scratch folder of one guarded run, and what was not done for real in it."""

    scratch: Path
    on_skip: Callable[[Kind, str], None] = lambda kind, what: None
    on_use: Callable[[Use, str], None] = lambda use, path: None
    skipped: list[tuple[Kind, str]] = field(default_factory=list)
    last_skip_at: tuple[str, int] = ("", 0)  # The user's file and line.
    users: int = 0  # The blocks, threads and jobs that still run under it.

    def __post_init__(self) -> None:
        self.overlay = Overlay(self.scratch)

    def skip(self, kind: Kind, what: str) -> None:
        """List a command or a request that was not run."""
        self.skipped.append((kind, what))
        if frame := ownership.users_frame(sys._getframe()):
            self.last_skip_at = frame.f_code.co_filename, frame.f_lineno
        self.on_skip(kind, what)


class RefusedError(PermissionError):
    """A guard stopped a change that it could neither redirect nor skip."""

    def __init__(self, what: str) -> None:
        super().__init__(f"Batch Lab changes nothing of yours, so it refused {what}")


# A context variable leaves a notebook's other threads alone, and follows a coroutine into the
# thread that runs it, as fsspec's do. Where it is not set, the whole process's guard applies.
_guard: ContextVar[Guard | None] = ContextVar("guard")
process_guard: Guard | None = None


def current() -> Guard | None:
    """Return the guard that the running code is under, if there is one."""
    guard = _guard.get(process_guard)
    return guard if guard and guard.users else None


@contextmanager
def under(guard: Guard | None) -> Iterator[None]:
    token = _guard.set(guard)
    try:
        yield
    finally:
        _guard.reset(token)


def unguarded() -> AbstractContextManager[None]:
    """Let a block reach the real files, as the guards' own bookkeeping must."""
    return under(None)


_MISSING = object()
_FUNCTIONS = (BuiltinFunctionType, FunctionType, MethodType, type)
_targets: list[tuple[object, str, Change]] = []  # All that `wrap` has been asked to wrap.
_wrappers: dict[int, Stock] = {}  # By the id of the stock function, which its wrapper keeps alive.
_swapped: list[tuple[object, str, object, object]] = []  # Owner, name, its old value, and ours.
_searched_modules: set[str] = set()
_users_modules: list[str] = []
_library_aliases: list[tuple[object, str]] = []  # Libraries' own names for functions that we wrap.
lock = threading.RLock()


def wrap(owner: object, names: str, change: Change) -> None:
    """Under a guard, turn `owner.name(...)` into `change(guard, stock, ...)`, for each name."""
    with lock:
        for name in names.split():
            if hasattr(owner, name):  # Each operating system and each version lacks some.
                _targets.append((owner, name, change))
                if _swapped:
                    _wrap_now(owner, name, change)


def wrap_on_import(libraries: Mapping[str, Mapping[str, Change]]) -> None:
    """Wrap functions of these modules once they are imported. A name may be "Class.method"."""

    def wrap_module(changes: Mapping[str, Change], module: ModuleType) -> None:
        for dotted_name, change in changes.items():
            *path, name = dotted_name.split(".")
            owner: object = module
            for part in path:
                owner = getattr(owner, part, None)
            if owner is not None:
                wrap(owner, name, change)

    for module_name, changes in libraries.items():
        register_post_import_hook(functools.partial(wrap_module, changes), module_name)


def turn_on() -> None:
    """Put the wrappers in place. Call it with `lock` held."""
    if not _swapped:
        for target in _targets:
            _wrap_now(*target)
    for module, name in _find_aliases():
        if id(value := vars(module).get(name)) in _wrappers:
            _swap(module, name, _wrappers[id(value)])


def turn_off() -> None:
    """Put the stock functions back. Call it with `lock` held."""
    while _swapped:
        owner, name, old, ours = _swapped.pop()
        if vars(owner).get(name) is not ours:
            continue  # Somebody has replaced it since.
        if old is _MISSING:
            delattr(owner, name)
        else:
            setattr(owner, name, old)


def _find_aliases() -> list[tuple[object, str]]:
    """List the names under which modules keep a stock function, as `tarfile` keeps `open`."""
    # `posix` and `_io` are among the modules, so `import` also finds what guarded code has written.
    # Searching thousands of modules is slow, so a library's is searched only once.
    for name in sys.modules.keys() - _searched_modules:
        _searched_modules.add(name)
        module = sys.modules.get(name)
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if name == "__main__" or (isinstance(file, str) and ownership.is_users(file)):
            _users_modules.append(name)
        else:
            _library_aliases.extend(_aliases_in(module))
    users = [alias for name in _users_modules for alias in _aliases_in(sys.modules.get(name))]
    return _library_aliases + users


def _aliases_in(module: object) -> list[tuple[object, str]]:
    names = list(vars(module).items()) if isinstance(module, ModuleType) else []
    return [
        (module, n) for n, value in names if type(value) in _FUNCTIONS and id(value) in _wrappers
    ]


def _wrap_now(owner: object, name: str, change: Change) -> None:
    stock = getattr(owner, name)
    if getattr(stock, "guards", None) is change:  # An alias, imported while the wrappers were on.
        return
    if id(stock) not in _wrappers:

        @functools.wraps(stock, updated=())
        def wrapper(*args: object, **kwargs: object) -> object:
            guard = current()
            return change(guard, stock, *args, **kwargs) if guard else stock(*args, **kwargs)

        vars(wrapper)["guards"] = change
        _wrappers[id(stock)] = wrapper
    ours = _wrappers[id(stock)]
    is_static = isinstance(owner, type) and (
        isinstance(inspect.getattr_static(owner, name), staticmethod)
    )
    _swap(owner, name, staticmethod(ours) if is_static else ours)


def _swap(owner: object, name: str, value: object) -> None:
    _swapped.append((owner, name, vars(owner).get(name, _MISSING), value))
    setattr(owner, name, value)
