"""Reading a stored notebook: which pages are notebooks, and what is in their cells."""

import html
import re
from pathlib import Path

import nbformat
from nbformat import NotebookNode
from sphinx.application import Sphinx

RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^)#\s]*)(?:#([^)\s]*))?\)")  # The file, and the anchor.
# Sentences and lines that make sense only where the reader can run and edit the notebook.
_NOTEBOOK_ONLY = re.compile(
    r"(?m)(?:^|(?<=[.?!] ))(?:[^.?!\n]*(?:Shift\+Enter|double-click)|Run the next cell to get"
    r"|Run the cell, and|Run it like any other|Save the notebook"
    r"|Then write the code, run its)[^.?!\n]*\. ?"
    r"|, and run (?:both|this section's) cells again"
    r"|^\*My (?:prediction|explanation):\* \.\.\."
    r"|^(?:# NBVAL_\w+|views\.require_cell_above\().*\n"
)
WIDGET = "application/vnd.jupyter.widget-view+json"


def is_lesson(page: str) -> bool:
    return page.startswith("notebooks/")


def is_notebook(page: str) -> bool:
    return is_lesson(page) or page.startswith("labs/")


def lessons(app: Sphinx) -> list[str]:
    return sorted(filter(is_lesson, app.env.found_docs))


def read(app: Sphinx, page: str) -> NotebookNode:
    return nbformat.read(Path(app.srcdir, f"{page}.ipynb"), 4)


def for_readers(source: str) -> str:
    """Return a cell's text or code as a page or a slide shows it."""
    return _NOTEBOOK_ONLY.sub("", source)


def root_from(page: str) -> str:
    """The way from a page up to the site's top folder."""
    return "../" * page.count("/")


def tags(cell: NotebookNode) -> set[str]:
    return set(cell.metadata.get("tags", []))


def has_tag(cell: NotebookNode, tag: str) -> bool:
    return tag in tags(cell)


def explorer_index(notebook: NotebookNode) -> int:
    found = [index for index, cell in enumerate(notebook.cells) if has_tag(cell, "explorer")]
    if len(found) != 1:
        raise ValueError(f"a lesson needs one cell with the tag 'explorer', and has {len(found)}")
    return found[0]


def figures(cell: NotebookNode) -> list[str]:
    """The <img> tag of each figure that a code cell stores."""
    pages = (output.get("data", {}).get("text/html", "") for output in cell.outputs)
    return re.findall(r"<img [^>]*>", "".join(pages))


def alt_text(image: str) -> str:
    return html.unescape(re.findall(r'alt="([^"]*)"', image)[0])


def anchor(heading: str) -> str:
    """What JupyterLab calls this heading in a link."""
    return heading.replace("`", "").replace(" ", "-")


def anchors(cell: NotebookNode) -> list[str]:
    text = cell.source if cell.cell_type == "markdown" else ""
    prose = re.sub(r"(?s)```.*?```", "", text)  # A comment in code looks like a heading.
    return [anchor(heading) for heading in re.findall(r"(?m)^#+ (.*)", prose)]


def site_anchor(anchor: str) -> str:
    """What MyST calls the heading that has this anchor in JupyterLab."""
    return re.sub(r"[^\w-]", "", anchor).lower()
