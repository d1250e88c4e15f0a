"""Following an `autocast` that was made before the prediction, as a decorator is.

With no GPU, its constructor turned it off, and kept no trace of whether it was asked to be on.
`autocast("cuda")` and `autocast("cuda", enabled=False)` then look alike. Only the source tells.
"""

import ast
import contextlib
import inspect
import linecache
from collections.abc import Container, Iterator
from types import CodeType, FrameType

import torch

from helpers.memory.meta_cuda.notes import PredictionError
from helpers.usercode.patching import Patches, Stock, caller_of_patch
from helpers.usercode.source import cell_sources


def follow_earlier_autocasts(patches: Patches, made_later: Container[torch.autocast]) -> None:
    """Enter a new autocast in place of each older one. The user's object stays as it was."""
    stand_ins: list[torch.autocast] = []
    had_a_gpu = torch.cuda.is_available()

    def enter(stock: Stock, old: torch.autocast) -> torch.autocast:
        new = old
        if old not in made_later and old.device in ("cuda", "cpu"):
            is_known = old._enabled or had_a_gpu or old.device == "cpu"
            enabled = old._enabled if is_known else _was_asked_to_be_on(old, caller_of_patch())
            new = torch.autocast("cuda", old.fast_dtype, enabled, old._cache_enabled)
        stand_ins.append(new)
        stock(new)
        return old

    patches.wrap(torch.autocast, "__enter__", enter)
    patches.wrap(
        torch.autocast, "__exit__", lambda stock, _, *error: stock(stand_ins.pop(), *error)
    )


def _was_asked_to_be_on(old: torch.autocast, frame: FrameType) -> bool:
    """Read from the source whether an earlier autocast was made with `enabled=True`."""
    is_legacy = isinstance(old, torch.cuda.amp.autocast)
    if is_legacy and frame.f_back:  # Its own `__enter__` has called its parent's.
        frame = frame.f_back
    if frame.f_code.co_name == "decorate_autocast":
        function = inspect.unwrap(frame.f_locals["func"])
        calls, variables = _decorators_of(function.__code__), function.__globals__
    else:
        calls, variables = _assigned_to_what_is_entered(frame), frame.f_globals
    answers = {_enabled(call, 0 if is_legacy else 2, variables) for call in calls}
    if answers not in ({True}, {False}):
        raise PredictionError(
            "it enters an autocast that was made before the prediction. With no GPU, PyTorch has "
            "turned that off, and its source does not show whether it should be on. Write "
            '`with torch.autocast("cuda", ...)` where it is used'
        )
    return answers == {True}


def _nodes(lines: list[str]) -> Iterator[ast.AST]:
    with contextlib.suppress(SyntaxError):  # A cell may be unfinished.
        yield from ast.walk(ast.parse("".join(lines)))


def _autocast_calls(*expressions: ast.AST) -> Iterator[ast.Call]:
    for node in (node for expression in expressions for node in ast.walk(expression)):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("autocast"):
            yield node


def _decorators_of(code: CodeType) -> Iterator[ast.Call]:
    for node in _nodes(linecache.getlines(code.co_filename)):
        # A decorated function's first line is that of its first decorator.
        decorators = getattr(node, "decorator_list", None)
        if decorators and decorators[0].lineno == code.co_firstlineno:
            yield from _autocast_calls(*decorators)


def _assigned_to_what_is_entered(frame: FrameType) -> Iterator[ast.Call]:
    """For `with self.amp:`, find each `self.amp = ...` in that file, and in the notebook."""
    here = linecache.getlines(frame.f_code.co_filename)
    entered = {
        ast.unparse(item.context_expr)
        for node in _nodes(here)
        if isinstance(node, ast.With) and node.lineno == frame.f_lineno
        for item in node.items
    }
    for lines in [here, *(entry[2] for entry in cell_sources().values())]:
        for node in _nodes(lines):
            if isinstance(node, ast.Assign) and entered & set(map(ast.unparse, node.targets)):
                yield from _autocast_calls(node.value)


def _enabled(call: ast.Call, position: int, variables: dict[str, object]) -> bool | None:
    """Return the call's `enabled` argument, or None if that is more than a constant or a global."""
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    if None in keywords or any(isinstance(argument, ast.Starred) for argument in call.args):
        return None
    match call.args[position] if len(call.args) > position else keywords.get("enabled"):
        case None:
            return True
        case ast.Constant(value=value):
            return bool(value)
        case ast.Name(id=name) if isinstance(variables.get(name), bool):
            return bool(variables[name])
    return None
