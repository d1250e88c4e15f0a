"""Telling whether a learner's code has changed, in a kernel or in a saved notebook.

An answer is more than its function: the fix may be in a class or a helper that the function uses.
So its *code* is a dict from each such name to a digest of that name's definition. Comments,
docstrings and layout do not count, and a digest is the same in a kernel and in the saved file.
"""

import ast
import dis
import hashlib
import inspect
import linecache
import re
import symtable
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any

Code = dict[str, str]
CONSTANT = "="  # It starts the digest of a number or a string.
_PLAIN = bool, int, float, str
_ONLY_RETURNS = {"RESUME", "LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST", "RETURN_VALUE"}
_LOADS = "LOAD_GLOBAL", "LOAD_NAME"
_MAGIC = re.compile(r"^([ \t]*)[%!].*$", re.MULTILINE)


@dataclass(frozen=True)
class Definition:
    digest: str
    uses: frozenset[str] = frozenset()


def definitions_in(cells: Iterable[str]) -> dict[str, Definition]:
    """Return the last definition of each function, class and constant in these cells."""
    constants, functions = {}, {}
    for node in (node for cell in cells for node in _statements(cell)):
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Assign(targets=[ast.Name(id=name)], value=ast.Lambda())
            ):
                functions[name] = Definition(_digest(node), _globals_used(node))
            case ast.Assign(targets=[ast.Name(id=name)], value=expression):
                if isinstance(value := _constant_value(expression), _PLAIN):
                    constants[name] = _constant(value)
    return constants | functions  # A later `chunk_sizes = 3` does not undo the exercise.


def versions_of(name: str, cells: Iterable[str]) -> list[Code]:
    """Return each definition of the function or class `name` in these cells, in order."""
    nodes = (node for cell in cells for node in _statements(cell))
    kinds = ast.FunctionDef, ast.ClassDef
    return [
        {name: _digest(node)} for node in nodes if isinstance(node, kinds) and node.name == name
    ]


def names_set_by(cell: str) -> set[str]:
    """Return the notebook's variables that this cell defines, assigns or imports."""
    source = ast.unparse(ast.Module(_statements(cell), []))
    with suppress(SyntaxError):  # Some errors are found only after parsing.
        symbols = symtable.symtable(source, "<cell>", "exec").get_symbols()
        return {each.get_name() for each in symbols if each.is_assigned() or each.is_imported()}
    return set()


def _constant_value(expression: ast.expr) -> object:
    """Return the value of a constant such as `10**-5`, which the compiler works out, or None."""
    with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
        code = compile(ast.Expression(expression), "<constant>", "eval")
        if {instruction.opname for instruction in dis.get_instructions(code)} <= _ONLY_RETURNS:
            return eval(code)
    return None


def saved_code(name: str, definitions: Mapping[str, Definition]) -> Code:
    """Return the code of `name`, given the definitions of its notebook."""
    return _with_what_it_uses(name, definitions.get)


def live_code(name: str, answer: object) -> Code:
    """Return the code of a function in this kernel. It is empty if the source is not at hand."""
    function = next(_functions_of(answer), None)
    if function is None:
        return {}
    namespace = {**function.__globals__, name: answer}
    return _with_what_it_uses(
        name, lambda used: _live_definition(used, namespace.get(used), function)
    )


def namespace_of(answer: object) -> dict[str, Any]:
    """Return the variables of the notebook in which `answer` was defined."""
    return next((function.__globals__ for function in _functions_of(answer)), {})


def variables_used(answer: object) -> dict[str, object]:
    """Return the notebook's variables that `answer` may read, itself or through its helpers.

    This needs no source, so it also covers a list, a tensor, or a function from a `%%time` cell.
    """
    namespace = namespace_of(answer)
    return {name: namespace[name] for name in names_used(answer) if name in namespace}


def names_used(answer: object, opnames: tuple[str, ...] = _LOADS) -> list[str]:
    """List the global names in `answer` and its helpers. "IMPORT_NAME" lists their imports."""
    functions = list(_functions_of(answer))
    for function in functions:  # The list grows as helpers are found.
        namespace = function.__globals__
        for name in _names_in(function.__code__, _LOADS):
            helpers = _functions_of(namespace.get(name))
            functions += [f for f in helpers if f.__globals__ is namespace and f not in functions]
    return [name for function in functions for name in _names_in(function.__code__, opnames)]


def _names_in(code: CodeType, opnames: tuple[str, ...]) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in opnames:
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):  # A nested function or class.
            yield from _names_in(instruction.argval, opnames)


def is_function(value: object) -> bool:
    """Say whether `value` could be an answer. A model is callable too, but it is a result."""
    return inspect.isroutine(value) or isinstance(value, partial | type)


def _with_what_it_uses(name: str, look_up: Callable[[str], Definition | None]) -> Code:
    """Return the digests of `name` and of every definition that it uses, directly or not."""
    code, waiting = {}, [name]
    while waiting:
        name = waiting.pop()
        if name not in code and (definition := look_up(name)):
            code[name] = definition.digest
            waiting += definition.uses
    return dict(sorted(code.items()))


def _live_definition(name: str, value: object, answer: FunctionType) -> Definition | None:
    """Return the definition behind a kernel's variable, if the answer's notebook has one."""
    if isinstance(value, _PLAIN):
        return _constant(value)
    for function in _functions_of(value):
        if function.__globals__ is answer.__globals__:  # From the notebook, not from a library.
            # IPython keeps each cell's source in linecache, under the name that its code carries.
            cell = "".join(linecache.getlines(function.__code__.co_filename))
            return definitions_in([cell]).get(name)
    return None


def _functions_of(value: object) -> Iterator[FunctionType]:
    """Yield the function behind `value`, or the methods of a class."""
    for member in vars(value).values() if inspect.isclass(value) else [value]:
        if isinstance(member, partial):
            member = member.func
        if isinstance(member, FunctionType | staticmethod | classmethod):
            function = inspect.unwrap(member)  # type: ignore[arg-type]
            if isinstance(function, FunctionType):
                yield function


@lru_cache(maxsize=256)
def _statements(cell: str) -> list[ast.stmt]:
    for source in (cell, _MAGIC.sub(r"\1pass", cell)):
        try:
            with warnings.catch_warnings(action="ignore"):  # Such as one about a string's escapes.
                return ast.parse(source).body
        except (SyntaxError, ValueError):
            continue  # Try again without IPython's magics. A cell that cannot run defines nothing.
    return []


def _constant(value: object) -> Definition:
    return Definition(CONSTANT + _hash(repr(value)))


def _globals_used(node: ast.AST) -> frozenset[str]:
    names = [part for part in ast.walk(node) if isinstance(part, ast.Name)]
    local = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    local |= {part.arg for part in ast.walk(node) if isinstance(part, ast.arg)}
    return frozenset({name.id for name in names} - local)


def _digest(node: ast.AST) -> str:
    return _hash(_describe(node))


def _describe(node: object) -> str:
    """Write a syntax tree as text, without docstrings.

    `ast.dump` would include empty fields, which differ between versions of Python.
    """
    if isinstance(node, list):
        return ",".join(_describe(item) for item in node if not _is_docstring(item))
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = (f"{k}={_describe(v)}" for k, v in ast.iter_fields(node) if v not in (None, []))
    return f"{type(node).__name__}({';'.join(fields)})"


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _hash(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:12]
