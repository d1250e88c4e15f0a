"""Choosing the part of a notebook's cell that a slide shows.

A cell's metadata `slide` is a list of marks. Each mark is a piece of text, and picks the statement
or the sentence that has it. An empty list leaves the cell out. A cell with no marks gets a default.
"""

import ast
import re
from collections.abc import Iterator

from nbformat import NotebookNode

MOST_LINES = 12  # Of code that has no marks.
MOST_PRINTED = 6
MOST_BESIDE_A_FIGURE = 270  # Characters: three lines.
_TAUGHT = re.compile(
    r"\b(dist|memory|timing)\.|DDP|Parallel|Sampler|autocast|shard|backward|launch"
)
_SENTENCE_END = re.compile(r"(?<=[.?!])(?<!et al\.)(\*\*|\)|\")? +(?=[A-Z0-9`*\[(\"])")


def marks(cell: NotebookNode) -> list[str] | None:
    return cell.metadata.get("slide")


def _picked(parts: list[str], wanted: list[str], source: str) -> set[int]:
    for mark in wanted:
        if not any(mark in part for part in parts):
            raise ValueError(f"the slide mark {mark!r} is not in its cell:\n{source}")
    return {index for index, part in enumerate(parts) if any(mark in part for mark in wanted)}


def _statements(body: list[ast.stmt], around: tuple[int, ...]) -> Iterator[tuple[range, set[int]]]:
    """Yield each statement's own lines, and the lines of the `def`, `for` or `if` around it."""
    for node in body:
        start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1
        inner = getattr(node, "body", [])
        own = range(start, inner[0].lineno - 1 if inner else node.end_lineno or start + 1)
        yield own, set(around)
        yield from _statements(inner, (*around, *own))
        for handler in getattr(node, "handlers", []):
            yield from _statements([handler], (*around, *own))
        for branch in filter(None, (getattr(node, name, []) for name in ("orelse", "finalbody"))):
            keyword = () if branch[0].col_offset == node.col_offset else (branch[0].lineno - 2,)
            yield from _statements(branch, (*around, *own, *keyword))


def _numbers(body: list[ast.stmt]) -> set[int]:
    """The lines at the top of an experiment that name its numbers."""
    lines: set[int] = set()
    for node in body:
        if not isinstance(node, ast.Assign) or node.lineno != len(lines) + 1:
            break
        lines.add(node.lineno - 1)
    return lines


def code_lines(cell: NotebookNode) -> list[int]:
    """Return the numbers of the lines to show. With no marks, those that use what we teach."""
    lines, body = cell.source.split("\n"), ast.parse(cell.source).body
    statements = list(_statements(body, ()))
    texts = ["\n".join(lines[number] for number in own) for own, _ in statements]
    shown = _numbers(body) if "experiment" in cell.metadata.get("tags", []) else set()
    if (wanted := marks(cell)) is not None:
        for index in _picked(texts, wanted, cell.source):
            shown |= {*statements[index][0], *statements[index][1]}
        return sorted(shown) if wanted else []
    is_short = sum(len(own) for own, _ in statements) <= MOST_LINES
    for (own, around), text in zip(statements, texts, strict=True):
        if is_short or (_TAUGHT.search(text) and len(shown | {*own, *around}) <= MOST_LINES):
            shown |= {*own, *around}
    return [number for number in sorted(shown) if lines[number].strip()]


def printed(cell: NotebookNode) -> list[str]:
    """Return what the cell printed. Of many lines, the first and the last ones."""
    if marks(cell) == []:
        return []
    lines = "".join(output.get("text", "") for output in cell.outputs).splitlines()
    if len(lines) > MOST_PRINTED + 2:
        return [*lines[: MOST_PRINTED // 2], "…", *lines[-(MOST_PRINTED // 2) :]]
    return lines


def sentences(paragraph: str) -> list[str]:
    """Cut a paragraph of Markdown into sentences. A list, a table or code is left whole."""
    if "\n" in paragraph:
        return [paragraph]
    found = [""]
    for piece in _SENTENCE_END.sub(lambda end: f"{end[1] or ''}\n", paragraph).split("\n"):
        # A full stop inside brackets, code or bold text ends no sentence of ours.
        last = found[-1]
        is_open = last.count("(") > last.count(")") or last.count("`") % 2 or last.count("**") % 2
        found[-1:] = [f"{last} {piece}".strip()] if is_open or not last else [last, piece]
    return found


def paragraphs(text: str) -> list[str]:
    """Cut Markdown at its blank lines, apart from those in a block of code."""
    text = re.sub(r"(?s)<!--.*?-->", "", text)
    return [
        part.strip()
        for part in re.findall(r"(?s)```.*?```|(?:(?!\n\n|```).)+", text)
        if part.strip()
    ]


def prose(cell: NotebookNode) -> list[list[str]]:
    """Return the sentences to show, by paragraph. With no marks, all but those in brackets."""
    cut = [sentences(paragraph) for paragraph in paragraphs(cell.source)]
    every = [sentence for paragraph in cut for sentence in paragraph]
    if (wanted := marks(cell)) is not None:
        shown = {every[index] for index in _picked(every, wanted, cell.source)}
    elif "point" in cell.metadata.get("tags", []):
        shown = set(_opening(cut))
    else:
        shown = {sentence for sentence in every if not sentence.startswith("(")}
    return [kept for paragraph in cut if (kept := [each for each in paragraph if each in shown])]


def introduction_and_question(text: str) -> tuple[list[str], str]:
    """Keep above an explorer only its questions, and the sentence that leads to them, if the whole
    text would leave too little room for the figure."""
    every = [sentence for paragraph in paragraphs(text) for sentence in sentences(paragraph)]
    first = next((index for index, sentence in enumerate(every) if sentence.endswith("?")), 0)
    cut = max(0, first - 1) if len(text) > MOST_BESIDE_A_FIGURE else 0
    return every[:cut], " ".join(every[cut:])


def _opening(cut: list[list[str]]) -> Iterator[str]:
    """Yield the first sentences of a point, as many as fit under its figure."""
    length = 0
    for sentence in cut[0]:
        length += len(re.sub(r"\]\([^)]*\)", "", sentence))
        if length > MOST_BESIDE_A_FIGURE and sentence is not cut[0][0]:
            return
        yield sentence
    if cut[0][-1].endswith(":") and cut[1:]:  # A colon leads on to a formula or a list.
        yield from cut[1]
