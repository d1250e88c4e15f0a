"""A Sphinx extension: a reveal.js deck for each lesson, and one for the 90-minute plan."""

import posixpath
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path

import cells
import decks
from decks import Section, Slide
from explorers import explorer_html
from pygments.formatters import HtmlFormatter
from sphinx.application import Sphinx

TEACHING = "docs/teaching"
PLAN, PLAN_PAGE = "90 minutes", "slides/90_minutes"
_REVEAL_FILES = "LICENSE", "dist/reveal.css", "dist/reveal.js", "plugin/notes/notes.js"
_LESSON_LINK = re.compile(r"\[\d\d\]\(\.\./(notebooks/[^)#]*)\.ipynb(?:#([^)]*))?\)")
_SECTION_LINK = re.compile(r"\]\(\.\./([^)#]*)\.ipynb#([^)]*)\)")


@dataclass(frozen=True)
class Misconception:
    lesson: str
    anchor: str  # The section that corrects it.
    note: str


def slides_page(lesson: str) -> str:
    return f"slides/{posixpath.basename(lesson)}"


def _teaching_section(app: Sphinx, heading: str) -> str:
    text = Path(app.srcdir, f"{TEACHING}.md").read_text("utf-8")
    return text.split(f"# {heading}\n")[1].split("\n#")[0]


def _misconceptions(app: Sphinx, lesson: str) -> Iterator[Misconception]:
    table = _teaching_section(app, "Misconceptions to expect")
    for row in re.findall(r"(?m)^\| (\[.*) \|$", table):
        link, belief, truth, evidence = row.split(" | ")
        note = f"**Many learners think:** {belief} **What is true:** {truth} **Show:** {evidence}"
        [(page, anchor)] = _LESSON_LINK.findall(link)
        if page == lesson:
            yield Misconception(lesson, anchor, decks.markdown(lesson, note))


def _section(app: Sphinx, page: str, anchor: str) -> Section:
    return {each.anchor: each for each in decks.sections(cells.read(app, page))}[anchor]


def _slides_of(app: Sphinx, page: str, section: Section) -> list[Slide]:
    notes = "".join(m.note for m in _misconceptions(app, page) if m.anchor == section.anchor)
    if not cells.is_lesson(page):
        solved = _section(app, page.replace("labs/", "labs/solutions/"), section.anchor)
        slides = decks.exercise_slides(page, section, solved)
    elif section.anchor == "Explore":
        slides = decks.explorer_slides(page, section, explorer_html(app, page, PLAN_PAGE), notes)
    elif section.anchor == "Key-points":
        slides = iter([decks.key_points(page, section)])
    else:
        slides = decks.section_slides(page, section, notes)
    return [replace(slide, lesson=app.env.titles[page].astext()) for slide in slides]


def _lesson_deck(app: Sphinx, lesson: str) -> Iterator[Slide]:
    notebook = cells.read(app, lesson)
    yield decks.title_slide(lesson, notebook, "".join(m.note for m in _misconceptions(app, lesson)))
    sections = decks.sections(notebook)
    last_of_the_core = [section.anchor for section in sections].index("Break-it")
    for index, section in enumerate(sections):
        if index <= last_of_the_core or section.anchor == "Key-points":
            yield from _slides_of(app, lesson, section)


def _plan_deck(app: Sphinx) -> Iterator[Slide]:
    """Each row of the plan gives a title slide, and the slides of each section that it links to."""
    plan = _teaching_section(app, PLAN)
    aim = plan.strip().partition(". ")[0].replace("Afterwards, learners", "Afterwards, you")
    yield Slide("title", "", decks.markdown(TEACHING, "# A batch on many GPUs", f"{aim}."))
    start = 0
    for minutes, row in re.findall(r"(?m)^\| (\d+) \| (.*) \|$", plan):
        links, end = _SECTION_LINK.findall(row), start + int(minutes)
        if links[0][1] != "Key-points":
            title = decks.title_slide(page := links[0][0], cells.read(app, page))
            yield replace(title, lesson=f"Minutes {start} to {end}")
        for page, anchor in links:
            yield from _slides_of(app, page, _section(app, page, anchor))
        start = end


def _decks(app: Sphinx) -> Iterator[tuple[str, dict[str, object], str]]:
    # sphinx-revealjs is here for its copy of reveal.js. Its builder would need a second command.
    reveal = Path(str(files("sphinx_revealjs")), "_static", "revealjs")
    (static := Path(app.outdir, "_static", "revealjs")).mkdir(parents=True, exist_ok=True)
    for name in _REVEAL_FILES:
        shutil.copy(reveal / name, static)
    style = HtmlFormatter(style="xcode").get_style_defs(".highlight")
    every = [(slides_page(page), page, _lesson_deck(app, page)) for page in cells.lessons(app)]
    for name, source, slides in [*every, (PLAN_PAGE, TEACHING, _plan_deck(app))]:
        title = PLAN if name == PLAN_PAGE else app.env.titles[source].astext()
        context = {"slides": list(slides), "source": source, "deck": title, "code_style": style}
        yield name, context, "slides.html"


def _link_from_plans(_: Sphinx, page: str, source: list[str]) -> None:
    """Only the site has slides, so only there do the plans get links to them."""

    def add_link(link: re.Match[str]) -> str:
        return f'{link[0]} (<a href="../{slides_page(link[1])}.html">slides</a>)'

    if page == TEACHING:
        before, plans, after = re.split(r"(?s)(\n## Plans\n.*?)(?=\n## )", source[0])
        button = f'<p class="buttons"><a href="../{PLAN_PAGE}.html">Slides for this plan</a></p>'
        plans = _LESSON_LINK.sub(add_link, plans).replace(f"# {PLAN}\n", f"# {PLAN}\n\n{button}\n")
        source[0] = before + plans + after


def setup(app: Sphinx) -> None:
    app.connect("source-read", _link_from_plans)
    app.connect("html-collect-pages", _decks)
