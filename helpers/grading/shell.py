"""The IPython shell in which a learner's cells run."""

import ast
import os
import re
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

_INSTALLER = re.compile(r"\b(pip[\d.x]*|conda|mamba|micromamba|uv|poetry|apt|apt-get|brew)\b")


class GradingShell(InteractiveShell):
    """Runs cells as a kernel does, but skips every magic and command that installs packages."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.never_set: dict[str, BaseException] = {}  # Names whose statement raised, and why.

    async def run_ast_nodes(self, nodelist: list[ast.stmt], cell_name: str, **options: Any) -> bool:  # type: ignore[override]
        """Go on after a statement that raises.

        The import of a learner's own module fails here, and the imports below it are still needed.
        """
        options["interactivity"], raised = "none", False
        for statement in nodelist:
            if await super().run_ast_nodes([statement], cell_name, **options):
                error, raised = options["result"].error_in_exec, True
                if isinstance(error, NameError):  # Keep the first cause.
                    error = self.never_set.get(error.name or "", error)
                self.never_set |= dict.fromkeys(_names_set_by(statement), error)
        return raised

    def ask_exit(self) -> None:
        os._exit(0)

    def enable_gui(self, gui: str | None = None) -> None:
        """Do nothing for `%matplotlib`, since there is no screen."""

    def system(self, cmd: str) -> None:  # type: ignore[override]
        if not _INSTALLER.search(cmd):
            self.system_piped(cmd)

    def getoutput(self, cmd: str, split: bool = True, depth: int = 0) -> object:
        return super().getoutput("" if _INSTALLER.search(cmd) else cmd, split, depth + 1)

    def run_line_magic(self, magic_name: str, line: str, _stack_depth: int = 1) -> object:
        if _INSTALLER.fullmatch(magic_name):
            return None
        return super().run_line_magic(magic_name, line, _stack_depth + 1)

    def run_cell_magic(self, magic_name: str, line: str, cell: str) -> object:
        if magic_name in ("bash", "sh", "script", "cmd") and _INSTALLER.search(cell):
            return None
        return super().run_cell_magic(magic_name, line, cell)

    def showtraceback(self, *_: object, **__: object) -> None:
        """Show no traceback. Nobody would read it, and IPython is slow to format one."""


def _names_set_by(statement: ast.stmt) -> list[str]:
    """List the names that a statement sets. For `from m import *`, that is "*"."""
    nodes = list(ast.walk(statement))
    names = [n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    names += [(n.asname or n.name).partition(".")[0] for n in nodes if isinstance(n, ast.alias)]
    return names + [n.name for n in nodes if isinstance(n, ast.FunctionDef | ast.ClassDef)]
