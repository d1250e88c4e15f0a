"""What a saved notebook says about its exercises. Nothing is run, and PyTorch is not imported."""

import re
from collections.abc import Iterator
from pathlib import Path

from helpers.labbook.definitions import CONSTANT, Code, definitions_in, saved_code
from helpers.labbook.editions import contents_of
from helpers.labbook.notebook_files import Cell, parse_notebook
from helpers.labbook.starters import REPLACED, is_starter, replaces_an_answer
from helpers.labbook.verdicts import ERROR, FAILED, NOT_ATTEMPTED, PASSED, Result

NOT_CHECKED = "not checked"  # There is an answer, and no saved result for that code.
BEST_FIRST = PASSED, FAILED, ERROR, NOT_CHECKED, NOT_ATTEMPTED
_STATUS = "|".join([PASSED, FAILED, ERROR, NOT_ATTEMPTED])


class SavedNotebook:
    """A notebook file. Raises `ValueError`, with the reason, if it cannot be read as one."""

    def __init__(self, path: Path) -> None:
        try:
            self.path, self.file = path, parse_notebook(path.read_bytes())
            cells = [cell for cell in self.file.cells if cell.kind == "code"]
            self._cells = sorted(cells, key=lambda cell: cell.count or 0)  # As they ran.
            self._texts = [_text_of(cell) for cell in self._cells]
            # The sort is stable, so results that were saved without a time stay in that order.
            self._records = sorted(_records_in(self._cells), key=lambda record: record.time)
        except OSError as error:
            raise ValueError(f"it cannot be opened ({error.strerror})") from None
        except (KeyError, TypeError, AttributeError):
            raise ValueError("it is damaged: its outputs are not a notebook's") from None
        self._definitions = definitions_in(self.file.sources("code"))
        self.contents = contents_of(self.file)

    @property
    def is_course_solution(self) -> bool:
        return self.file.is_course_solution(self.path.resolve().parts)

    def holds(self, code: Code) -> bool:
        """Say whether the notebook's definitions are the ones that `code` describes."""
        saved = {name: definition.digest for name, definition in self._definitions.items()}
        # A kernel also knows constants that were computed, such as `len(data)`. A file does not.
        compared = [name for name in code if name in saved or not code[name].startswith(CONSTANT)]
        return all(saved.get(name) == code[name] for name in compared)

    def result(self, id: str) -> Result:
        """Return the latest saved result that is about the code that the notebook has now."""
        code = saved_code(id, self._definitions)
        if is_starter(id, code) and replaces_an_answer(id, self.file.sources("code")):
            return Result(id, NOT_ATTEMPTED, REPLACED)
        records = [record for record in self._records if record.id == id]
        if current := [record for record in records if self.holds(record.code)]:
            latest = current[-1]
            # An answer whose source the kernel did not have, such as a lambda, records no code.
            return latest if latest.code else Result(id, self._status_in_text(id, code))
        if is_starter(id, code) or not (records or self._cells_defining([id])):
            return Result(id, NOT_ATTEMPTED)
        return Result(id, NOT_CHECKED if records else self._status_in_text(id, code))

    def _status_in_text(self, id: str, code: Code) -> str:
        """Read the outputs' text, for notebooks from version 0.1 and those that lost metadata.

        Text does not say which code it is about. The execution counts say which cell ran last.
        """
        for pattern in (rf"^{id}: ({_STATUS})\.$", rf"^  {id} +({_STATUS})$"):  # check; summary
            found = [
                (cell.count or 0, match[1])
                for cell, text in zip(self._cells, self._texts, strict=True)
                for match in re.finditer(pattern, text, re.MULTILINE)
            ]
            if found:
                checked_at, status = found[-1]
                counts = [cell.count for cell in self._cells_defining([id, *code])]
                rerun = checked_at and any(n is None or n > checked_at for n in counts)
                return NOT_CHECKED if rerun or status == NOT_ATTEMPTED else status
        return NOT_CHECKED

    def _cells_defining(self, names: list[str]) -> list[Cell]:
        """Return the cells that define any of these names."""
        # Go by the text, so that a cell with a syntax error counts too.
        name = "|".join(names)
        pattern = re.compile(rf"^\s*(def|class) ({name})\b|^({name})\s*=\s*lambda\b", re.MULTILINE)
        return [cell for cell in self._cells if pattern.search(cell.source)]


def _text_of(cell: Cell) -> str:
    texts = (o.get("text") or o.get("data", {}).get("text/plain", "") for o in cell.outputs)
    return "\n".join("".join(lines) for lines in texts).replace("\r", "")


def _records_in(cells: list[Cell]) -> Iterator[Result]:
    """Yield what `show_with_record` kept in the outputs' metadata."""
    for output in (output for cell in cells for output in cell.outputs):
        for id, saved in output.get("metadata", {}).get("batchlab", {}).items():
            if saved["status"] in BEST_FIRST:
                code, time = dict(saved["code"]), saved.get("time", 0)
                yield Result(id, saved["status"], code=code, time=time)
