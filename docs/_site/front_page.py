"""A Sphinx extension: the README as the front page, the sidebar, and the repository's address."""

import html
import re
import shutil
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path

import cells
from copies import Repository, repository_of
from explorers import explorer_html, first_picture
from sphinx.application import Sphinx

EXPLORED = "notebooks/03_gradient_averaging"
INSTALLING = "docs/install"
_INVITATION = "Move the slider to follow one training step. Real PyTorch processes recorded it."
# A page is listed under the first pattern that it matches, so a new page needs no entry.
_SIDEBAR = {
    "Lessons": ["notebooks/[0-9]*", "labs/10_*"],  # "Next" leads from lesson 09 to the capstone.
    "Electives": ["notebooks/electives/*"],
    "Look up": [f"docs/{page}" for page in ("questions", "symptoms", "cheatsheet", "libraries")],
    "Your own code": [
        f"docs/{page}"
        for page in ("rehearse", "fit", "audit", "memory", "sharding", "trace", "guards")
    ],
    "Labs": ["labs/*"],
    "Manual": [INSTALLING, "docs/labs", "docs/teaching", "docs/*", "*"],
}
_LESSON_ROW = re.compile(r"(?m)^\| (\*\*)?\[(.*?)\]\((.*?)\.ipynb\)\**? \| (.*?) \|(.*)\|\n")


def _replace(text: str, pattern: str, new: str) -> str:
    text, count = re.subn(pattern, lambda _: new, text, count=1, flags=re.MULTILINE)
    if not count:
        raise ValueError(f"the front page needs text in README.md that matches {pattern}")
    return text


def _ways_in(repository: Repository | None) -> str:
    first = "notebooks/00_start_here"
    links = {"Start reading": f"{first}.html", "Install": "#install"}
    if repository:
        links |= {"Run in Colab": repository.colab(first), "GitHub": repository.address}
    links |= {"Find a fix": "docs/symptoms.html", "Teach": "docs/teaching.html"}
    buttons = (f'<a href="{address}">{name}</a>' for name, address in links.items())
    return f'<p class="buttons ways-in">{" ".join(buttons)}</p>'


def _cards(readme: str, picture_of: Callable[[str], str]) -> str:
    """Make a card of each row in the README's table of lessons."""
    cards = []
    for bold, title, page, subject, lab in _LESSON_ROW.findall(readme):
        picture = picture_of(page) if cells.is_lesson(page) else "_static/logo.svg"
        labs = re.findall(r"\((.*?)\.ipynb\)", lab)
        subject = re.sub("`(.*?)`", r"<code>\1</code>", html.escape(subject))
        cards.append(
            f'<li><a href="{page}.html"><img src="{picture}" alt="" loading="lazy">'
            f"<strong>{html.escape(title)}</strong></a><span>{subject}</span><small>"
            + "".join(f'<a href="{each}.html">Lab</a>' for each in labs)
            + ("<mark>Short route</mark>" if bold else "")
            + "</small></li>"
        )
    return f'<ul class="cards">{"".join(cards)}</ul>\n'


def front_page(
    readme: str, explorer: str, picture_of: Callable[[str], str], repository: Repository | None
) -> str:
    """Replace the README's still figure, its list and its table by the things themselves."""
    opening = f'{_ways_in(repository)}\n\n<div class="opening">{explorer}<p>{_INVITATION}</p></div>'
    page = _replace(readme, r"^!\[.*\n\n(^(- |  ).*\n)+", f"{opening}\n")
    page = _replace(page, r"^\| Lesson \|.*\n(^\|.*\n)+", _cards(readme, picture_of))
    page = _replace(page, r"The lessons in bold are the short route, which", "The short route")
    if repository:
        page = _replace(page, r"In a clone of this repository, with", "With")
        page = _replace(page, r"^(?=python run\.py )", repository.clone_commands)
    return page


def _sidebar(pages: set[str], repository: Repository | None) -> str:
    lines = []
    for caption, patterns in _SIDEBAR.items():
        lines += ["", "```{toctree}", ":hidden:", f":caption: {caption}", ""]
        for pattern in patterns:
            lines += (found := sorted(page for page in pages if fnmatch(page, pattern)))
            pages = pages - set(found)
        if repository and not pages:
            lines.append(f"The repository <{repository.address}>")
        lines += ["```", ""]
    return "\n".join(lines)


def _adapt(app: Sphinx, page: str, source: list[str]) -> None:
    repository = repository_of(app)
    if page == app.config.root_doc:
        explorer = explorer_html(app, EXPLORED, page)
        source[0] = front_page(source[0], explorer, lambda p: first_picture(app, p), repository)
        source[0] += _sidebar(app.env.found_docs - {page}, repository)
    elif page == INSTALLING and repository:
        title, _, rest = source[0].partition("\n")
        source[0] = (
            f"{title}\n\nGet a clone of [the repository]({repository.address}):\n\n"
            f"```\n{repository.clone_commands}```\n{rest}"
        )


def _add_index(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        page = Path(app.outdir, f"{app.config.root_doc}.html")
        shutil.copyfile(page, page.with_name("index.html"))


def setup(app: Sphinx) -> None:
    app.connect("env-get-outdated", lambda app, *_: [app.config.root_doc])  # Pages come and go.
    app.connect("source-read", _adapt)
    app.connect("build-finished", _add_index)
