"""The learners' predictions and explanations, by question, on one page."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from itertools import groupby
from pathlib import Path

from helpers.grading.submissions import ANSWERS_PAGE_START, Notebook, Submission, blank_cells
from helpers.labbook.working_copy import write_whole

_LABEL = re.compile(r"[*_]*My (?:prediction|explanation|plan)[*_]*:[*_]*", re.IGNORECASE)
_QUESTION = re.compile(r"\*\*(Predict|Explain)\.\*\*")
_DOTS = re.compile(r"^\s*(\.\.\.|…)")
# The policy lets the page load and run nothing, whatever a learner wrote.
_HEAD = f"""{ANSWERS_PAGE_START}
<html lang="en"><meta charset="utf-8"><title>Predictions and explanations</title>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body {{ font: 16px/1.5 sans-serif; max-width: 56rem; margin: 2rem auto; padding: 0 1rem }}
table {{ border-collapse: collapse; width: 100% }}
th, td {{ border-top: 1px solid #ccc; padding: .3rem .6rem; text-align: left; vertical-align: top }}
th {{ width: 12rem }} td {{ white-space: pre-wrap; overflow-wrap: anywhere }}
small {{ color: #555 }}
</style>
<h1>Predictions and explanations</h1>"""


@dataclass
class _Question:
    section: str
    answers: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))


def written_answers(notebook: Notebook) -> Iterator[tuple[str, str, str, str]]:
    """Yield each question's lab, section and text, and the answer, which may be empty."""
    lab, section, cells = next(iter(notebook.labs)), "", notebook.markdown
    for index, cell in enumerate(cells):
        if title := re.match(r"# Lab (\d\d)", cell):  # Several labs may be pasted into one file.
            lab = next((name for name in notebook.labs if name[:2] == title[1]), lab)
        section = next(iter(re.findall(r"^## (.*)", cell, re.MULTILINE)), section)
        if _LABEL.search(cell):
            question, answer = _LABEL.split(cell, maxsplit=1)
        elif _QUESTION.match(cell):  # The learner has typed over the label.
            question, _, answer = cell.partition("\n")
        else:
            continue
        parts = [_DOTS.sub("", answer).strip()]
        for following in cells[index + 1 :]:
            if not _is_learners_own(following):
                break
            parts.append(following.strip())
        yield lab, section, " ".join(question.split()), "\n".join(parts).strip()


def _is_learners_own(cell: str) -> bool:
    """Say whether the learner added this cell. Some answer in a new one, below the question."""
    if cell in blank_cells("markdown") or cell.startswith(("#", "<details>")):
        return False
    return not (_LABEL.search(cell) or _QUESTION.match(cell))


def write_answers(submissions: list[Submission], path: Path) -> None:
    """Write the page, with the labs in which somebody has answered a question."""
    labs: dict[str, dict[str, _Question]] = defaultdict(dict)
    for submission in sorted(submissions, key=lambda submission: submission.learner.casefold()):
        if submission.notebook.labs:
            for lab, section, text, answer in written_answers(submission.notebook):
                answers = labs[lab].setdefault(text, _Question(section)).answers[submission.learner]
                if answer and answer not in answers:
                    answers.append(answer)

    sections = []
    for lab, questions in sorted(labs.items()):
        if any(any(question.answers.values()) for question in questions.values()):
            sections.append(f"<h2>Lab {lab}</h2>")
            # By exercise number, since an older copy of the lab may word a question differently.
            ordered = sorted(questions.items(), key=lambda item: item[1].section[:2])
            for section, group in groupby(ordered, lambda item: item[1].section):
                sections.append(f"<h3>{escape(section)}</h3>")
                sections += [_show(text, question) for text, question in group]
    page = "\n".join([_HEAD, *(sections or ["<p>Nobody has written an answer.</p>"])])
    write_whole(path.resolve(), page.encode())


def _show(text: str, question: _Question) -> str:
    text = re.sub(r"\*\*(.+?)\*\*", r"<b>\1</b>", escape(text))
    text = re.sub(r"`(.+?)`", r"<code>\1</code>", text)
    lines = [f"<p>{text}</p>", "<table>"]
    for learner, answers in question.answers.items():
        lines += [f"<tr><th>{escape(learner)}</th><td>{escape(a)}</td></tr>" for a in answers]
    lines.append("</table>")
    if silent := [learner for learner, answers in question.answers.items() if not answers]:
        lines.append(f"<p><small>No answer: {escape(', '.join(silent))}</small></p>")
    return "\n".join(lines)
