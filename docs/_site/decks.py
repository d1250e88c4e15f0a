"""Turning a lesson's cells into slides. excerpts.py picks the lines, and slides.js fits them."""

import html
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import cells
import excerpts
from markdown_it import MarkdownIt
from nbformat import NotebookNode
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

_ANSWER = re.compile(r"(?s)<details><summary>[^<]*</summary>(.*)</details>")


@dataclass(frozen=True)
class Slide:
    kind: str
    heading: str  # These three are HTML.
    body: str
    notes: str = ""
    lesson: str = ""  # The title at the slide's foot.


@dataclass(frozen=True)
class Section:
    heading: str
    cells: list[NotebookNode]

    @property
    def anchor(self) -> str:
        return cells.anchor(self.heading)


def sections(notebook: NotebookNode) -> list[Section]:
    """Each `##` heading, with the cells up to the next one. A cell is cut in two at a heading."""
    found: list[Section] = []
    for cell in notebook.cells[1:]:
        parts = re.split(r"(?m)^## (.*)", cell.source) if cells.anchors(cell) else [cell.source]
        if found and parts[0].strip():
            found[-1].cells.append(NotebookNode(cell, source=parts[0]))
        for heading, text in zip(parts[1::2], parts[2::2], strict=True):
            found.append(Section(heading, [NotebookNode(cell, source=text)]))
    return found


def markdown(page: str, *texts: str) -> str:
    """Render Markdown from `page`, with its relative links pointing to the site's pages."""

    def to_site(link: re.Match[str]) -> str:
        path = posixpath.join(posixpath.dirname(page), link[1]) if link[1] else page
        target, suffix = posixpath.splitext(posixpath.normpath(path))
        if suffix == ".py":  # The site has no page for a script, but this page links to it.
            return f"](../{page}.html)"
        return f"](../{target}.html#{cells.site_anchor(link[2] or '')})"

    text = cells.RELATIVE_LINK.sub(to_site, cells.for_readers("\n\n".join(texts)))
    return MarkdownIt().enable("table").render(text)


def _lines(kind: str, lines: list[str]) -> str:
    return f'<div class="{kind} divisible">{"".join(lines)}</div>' if lines else ""


def _code(cell: NotebookNode) -> str:
    """The chosen lines, and what the cell printed. A dotted rule stands for lines left out."""
    lexer, source = PythonLexer(stripnl=False), cell.source.split("\n")
    coloured = highlight(cell.source, lexer, HtmlFormatter(nowrap=True)).split("\n")
    lines, last = [], -1
    for number in excerpts.code_lines(cell):
        skipped = source[last + 1 : number]
        kind = "after-cut" if "".join(skipped).strip() else "after-blank" if skipped else ""
        indent = len(source[number]) - len(source[number].lstrip())
        lines.append(f'<div class="{kind}" style="--indent: {indent}ch">{coloured[number]}</div>')
        last = number
    printed = [f"<div>{html.escape(line)}</div>" for line in excerpts.printed(cell)]
    return _lines("code highlight", lines) + _lines("printed", printed)


def _question_and_answer(text: str) -> tuple[str, str]:
    question, answer, _ = _ANSWER.split(re.sub(r"(?m)^> ?|\*\*Predict\.\*\* ", "", text))
    return question, answer


def _text(page: str, cell: NotebookNode) -> str:
    """One sentence to a line, which is easier to read from the back than a paragraph."""
    groups = (markdown(page, *paragraph) for paragraph in excerpts.prose(cell))
    return "".join(f'<div class="paragraph">{group}</div>' for group in groups if group)


def _point(page: str, cell: NotebookNode) -> str:
    return markdown(page, *(" ".join(paragraph) for paragraph in excerpts.prose(cell)))


def section_slides(page: str, section: Section, notes: str) -> Iterator[Slide]:
    """Join the texts that follow each other. slides.js parts them again if they do not fit."""
    for kind, run in groupby(_cell_slides(page, section, notes), lambda slide: slide.kind):
        if kind == "terms":
            texts = list(run)
            body, spoken = "".join(t.body for t in texts), "".join(t.notes for t in texts)
            yield Slide(kind, texts[0].heading, body, spoken)
        else:
            yield from run


def _end_of_the_text(section: list[NotebookNode]) -> int:
    end = 0
    for index, cell in enumerate(section):
        if cells.has_tag(cell, "predict"):
            end = index
        elif (
            cell.cell_type == "code"
            and excerpts.marks(cell)
            and not cells.has_tag(cell, "experiment")
        ):
            texts = (i for i in range(index, len(section)) if section[i].cell_type == "markdown")
            end = next(texts, len(section)) + 1
    return end


def _cell_slides(page: str, section: Section, notes: str) -> Iterator[Slide]:
    """Terms, vote, experiment, answer, and the figure with its point, for each round.

    Beside a round, code is shown only if it has marks. Text and figures are shown up to the last
    vote, or up to the text that explains the last marked code. A section with no round is
    shown whole.
    """
    heading, question, answer = html.escape(section.heading.replace("`", "")), "", ""
    has_round = any(cells.has_tag(cell, "predict") for cell in section.cells)
    end = _end_of_the_text(section.cells) if has_round else len(section.cells)
    for index, cell in enumerate(section.cells):
        tags, is_marked = cells.tags(cell), bool(excerpts.marks(cell))
        if "predict" in tags:
            question, answer = _question_and_answer(cell.source)
            spoken = markdown(page, f"**Answer.** {answer}") + notes
            yield Slide("vote", "Vote", markdown(page, question), spoken)
        elif "experiment" in tags:
            if code := _code(cell):
                yield Slide("experiment", heading, code, f"<pre>{html.escape(cell.source)}</pre>")
            body = f'<div class="asked">{markdown(page, question)}</div>{markdown(page, answer)}'
            yield Slide("answer", "Answer", body, notes)
        elif "figure" in tags:
            *earlier, last = cells.figures(cell)
            point = section.cells[index + 1]
            yield from (Slide("figure", "", image) for image in earlier)
            yield Slide("figure", "", last + _point(page, point), markdown(page, point.source))
        elif "hide-input" in tags:
            if index < end:
                yield from (Slide("figure", "", image) for image in cells.figures(cell))
        elif cell.cell_type == "code":
            if (is_marked or not has_round) and (code := _code(cell)):
                yield Slide("code", heading, code)
        elif not tags and (is_marked or index < end) and (text := _text(page, cell)):
            yield Slide("terms", heading, text, markdown(page, cell.source))


def explorer_slides(page: str, section: Section, explorer: str, notes: str) -> Iterator[Slide]:
    question, answer = _question_and_answer(section.cells[0].source)
    introduction, question = excerpts.introduction_and_question(question)
    if introduction:
        yield Slide("terms", "Explore", markdown(page, *introduction))
    asked = markdown(page, question)
    yield Slide("explore", "", asked + explorer, markdown(page, f"**Answer.** {answer}") + notes)
    yield Slide("answer", "Answer", f'<div class="asked">{asked}</div>{markdown(page, answer)}')


def exercise_slides(page: str, section: Section, solved: Section) -> Iterator[Slide]:
    """A lab's exercise: its task, vote, starter code and solution, and the question afterwards."""
    heading = html.escape(section.heading.replace("`", ""))
    task, prediction, starter, *_, explain, example = section.cells[:6]
    yield Slide("terms", heading, _text(page, task))
    yield Slide("vote", "Vote", markdown(page, prediction.source.removeprefix("**Predict.** ")))
    solution = re.sub(r"(?m)^ *### .*\n?", "", solved.cells[2].source)
    for title, source in ("Your turn, in the lab", starter.source), ("One solution", solution):
        every_line = NotebookNode(source=source, outputs=[], metadata={"slide": [""]})
        yield Slide("code", title, _code(every_line))
    question, answer = _question_and_answer(
        explain.source.removeprefix("**Explain.** ") + example.source
    )
    yield Slide("vote", "Explain", markdown(page, question), markdown(page, answer))
    yield Slide("answer", "Answer", markdown(page, answer))


def key_points(page: str, section: Section) -> Slide:
    return Slide("summary", "Key points", markdown(page, section.cells[0].source))


def title_slide(page: str, notebook: NotebookNode, notes: str = "") -> Slide:
    title, opening, *aims = notebook.cells[0].source.split("\n\n")
    body = markdown(page, title, opening if opening.startswith(">") else "")
    return Slide("title", "", body, markdown(page, *aims) + notes)
