"""Reading the user's source around a collective, to tell why only some ranks reached it.

A rank that skips a batch and a rank that has fewer batches announce the same calls. Only the code
can tell them apart.
"""

import ast
import linecache
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_ABOUT_THE_RANK = re.compile(
    r"\b(get_|local_|global_|ddp_)?rank\b|is_main|is_master|master_process|is_global_zero",
    re.IGNORECASE,
)
_LOOPS = ast.For | ast.While
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


@dataclass(frozen=True)
class Context:
    """What encloses a call, in its own function and in those that called it."""

    in_loop: bool = False
    rank_branch: tuple[str, int] | None = None  # File and line of an `if` on the rank.
    skip: str = ""  # A line with which one rank can leave out this call for one batch, quoted.
    early_exit: str = ""  # A `break` or `return` in a loop around it, quoted.


def context_of(stack: Sequence[tuple[str, int]]) -> Context:
    """Read the code around each (file, line) of a stack, from the innermost outwards."""
    in_loop, rank_branch, skip, early_exit = False, None, "", ""
    for file, line in stack:
        for node in _enclosing(file, line):
            if isinstance(node, ast.If) and _ABOUT_THE_RANK.search(ast.unparse(node.test)):
                rank_branch = rank_branch or (file, node.lineno)
            if not in_loop:  # The innermost loop is the one over batches.
                skip = skip or _skipping_statement(file, node, line)
            if isinstance(node, _LOOPS):
                in_loop = True
                exits = (jump for jump in _jumps(node) if not isinstance(jump, ast.Continue))
                early_exit = early_exit or next((_quote(file, jump) for jump in exits), "")
    return Context(in_loop, rank_branch, skip if in_loop else "", early_exit)


def _enclosing(file: str, line: int) -> Iterator[ast.AST]:
    """Yield the nodes around a line, from the innermost out to its function."""
    linecache.checkcache(file)  # The user may have edited it since the last launch.
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return
    around = [
        node
        for node in ast.walk(tree)  # Parents come before their children.
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    for node in reversed(around):
        yield node
        if isinstance(node, _FUNCTIONS):
            return


def _skipping_statement(file: str, node: ast.AST, line: int) -> str:
    """Quote the statement with which `node` can leave out a line inside it, if there is one."""
    if isinstance(node, ast.If) and not node.orelse:
        return _quote(file, node)
    if isinstance(node, ast.Try):
        swallows = any(not isinstance(handler.body[-1], ast.Raise) for handler in node.handlers)
        return _quote(file, node) if swallows else ""
    if isinstance(node, _LOOPS | _FUNCTIONS):
        kind = ast.Continue if isinstance(node, _LOOPS) else ast.Return  # From a step function.
        before = (jump for jump in _jumps(node) if isinstance(jump, kind) and jump.lineno < line)
        return next((_quote(file, jump) for jump in before), "")
    return ""


def _jumps(parent: ast.AST) -> Iterator[ast.stmt]:
    """Yield a loop's or a function's own `continue`, `break` and `return` statements."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.Continue | ast.Break | ast.Return):
            yield node
        elif not isinstance(node, _LOOPS | _FUNCTIONS):
            yield from _jumps(node)


def _quote(file: str, node: ast.stmt) -> str:
    return f"line {node.lineno}: `{linecache.getline(file, node.lineno).strip()}`"
