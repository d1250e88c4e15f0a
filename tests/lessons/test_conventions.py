"""What makes a lesson safe to experiment with, checked on the stored notebooks."""

import ast
import re

import nbformat
import pytest

from helpers.course.claims import NOT_FOR_YOUR_NUMBERS
from helpers.views.folded import variables_of
from tests.lessons.names import overwritten_names, read_but_set_elsewhere
from tests.lessons.rounds import (
    cells_by_heading,
    is_folded,
    other_numbers,
    pairs,
    tags,
    tries,
    with_numbers,
)
from tests.material import ELECTIVES, LESSONS, code_cells

every_lesson = pytest.mark.parametrize("path", LESSONS + ELECTIVES, ids=lambda path: path.stem)
PARTS = ["predict", "experiment", "figure", "point"]


def sections(path):
    """Return each `##` heading with its cells."""
    found = {}
    for cell in nbformat.read(path, 4).cells[1:]:
        if cell.cell_type == "markdown" and cell.source.startswith("## "):
            found[cell.source.partition("\n")[0].removeprefix("## ")] = []
        if found:
            found[next(reversed(found))].append(cell)
    return found


@every_lesson
def test_a_prediction_is_followed_by_its_experiment_figure_and_point(path):
    cells = nbformat.read(path, 4).cells
    starts = [i for i, cell in enumerate(cells) if "**Predict.**" in cell.source]
    for distance, part in enumerate(PARTS):
        tagged = [i for i, cell in enumerate(cells) if part in tags(cell)]
        assert tagged == [start + distance for start in starts], part
    for question, experiment, figure, point in (cells[start : start + 4] for start in starts):
        assert re.fullmatch(r"> \*\*Predict\.\*\* .*\n> <details>.*</details>", question.source)
        assert experiment.cell_type == "code" and not is_folded(experiment)
        assert is_folded(figure) and any("image/png" in o.get("data", {}) for o in figure.outputs)
        assert point.cell_type == "markdown" and not point.source.startswith("#")


@every_lesson
def test_each_core_round_invites_a_change(path):
    found = sections(path)
    before_explore = list(found.values())[: list(found).index("Explore")]
    core = [cells for cells in before_explore if any("predict" in tags(c) for c in cells)]
    assert core
    for cells in core:
        assert any("try-it" in tags(cell) for cell in cells), cells[0].source
    for cell in code_cells(path):
        for numbers in other_numbers(cell):
            assert with_numbers(cell, numbers).source != cell.source


@every_lesson
def test_each_try_it_has_a_folded_answer_about_the_numbers_that_it_names(path):
    asked = [cell for cell in nbformat.read(path, 4).cells if "**Try it.**" in cell.source]
    assert asked == [question for question, _ in tries(cells_by_heading(path))]
    for cell in asked:
        assert re.fullmatch(r"\*\*Try it\.\*\* .*\n\n<details>.*</details>", cell.source)
        for name, value in cell.metadata.try_it.numbers.items():
            assert f"`{name} = {value!r}`".replace("'", '"') in cell.source


def lines_that_draw_or_claim(source):
    """Count every line of each simple statement that draws, claims or builds a title."""
    simple = ast.Expr, ast.Assign, ast.AugAssign, ast.Return, ast.Assert
    return sum(
        node.end_lineno - node.lineno + 1
        for node in ast.walk(ast.parse(source))
        if isinstance(node, simple)
        and re.search(r"\b(views|claim|plural|title|picture|plt)\b", ast.unparse(node))
    )


def test_drawing_is_counted():
    source = 'x = f()\nfor y in x:\n    title = "a"\n    views.bars(\n        y,\n    )\nprint(x)'
    assert lines_that_draw_or_claim(source) == 4


@every_lesson
def test_at_most_one_open_line_in_twenty_draws_or_claims(path):
    sources = [cell.source for cell in code_cells(path)[1:] if not is_folded(cell)]  # No imports.
    lines = [line for source in sources for line in source.split("\n") if line.strip()]
    assert sum(map(lines_that_draw_or_claim, sources)) <= len(lines) / 20


@every_lesson
def test_a_folded_cell_is_folded_everywhere_and_says_what_it_holds(path):
    for cell in code_cells(path):
        in_jupyterlab = cell.metadata.get("jupyter", {}).get("source_hidden", False)
        assert in_jupyterlab == is_folded(cell), cell.source
        assert not in_jupyterlab or cell.source.startswith("# "), "JupyterLab shows the first line"


@every_lesson
def test_no_open_cell_needs_a_folded_one(path):
    """What a learner can see is enough to paste into a script."""
    cells = code_cells(path)
    visible, folded = ([c.source for c in cells if is_folded(c) == on] for on in (False, True))
    assert read_but_set_elsewhere(visible, folded) == set()


@every_lesson
def test_a_folded_cell_first_requires_the_cell_above(path):
    cells = code_cells(path)
    sets = [variables_of(cell.source)[0] for cell in cells]
    for index, cell in enumerate(cells):
        if is_folded(cell) and "explorer" not in tags(cell):
            first = ast.unparse(ast.parse(cell.source).body[0])
            name = re.fullmatch(r"views\.require_cell_above\('(\w+)'.*\)", first)
            assert name, f"start this cell with views.require_cell_above:\n{cell.source}"
            setters = [number for number, names in enumerate(sets) if name[1] in names]
            assert setters == [index - 1], f"only the cell above may set {name[1]}"


@every_lesson
def test_no_folded_cell_needs_another_folded_one(path):
    """A learner may skip any of them."""
    cells = code_cells(path)
    visible = [cell.source for cell in cells if not is_folded(cell)]
    folded = [cell.source for cell in cells if is_folded(cell)]
    for source in folded:
        assert read_but_set_elsewhere([*visible, source], folded) == set(), source


def test_a_name_from_a_folded_cell_is_found():
    assert read_but_set_elsewhere(["a = 1", "def f(c): return a + b + c"], ["a = b = c = 2"]) == {
        "b"
    }


@every_lesson
def test_no_check_fails_blankly_or_before_the_figure(path):
    for cell in code_cells(path):
        tree = ast.parse(cell.source)
        blank = [node for node in ast.walk(tree) if isinstance(node, ast.Assert) and not node.msg]
        assert not blank, f"use claim in place of assert:\n{cell.source}"
        statements = [ast.unparse(s) for s in tree.body if not isinstance(s, ast.FunctionDef)]
        check_then_figure = r"(?s)\b(claim|assert_close)\(.*\bviews\.(?!plural|require)"
        assert not re.search(check_then_figure, "\n".join(statements)), cell.source


@every_lesson
def test_the_answer_under_explore_is_checked_against_the_figure(path):
    [cell] = [cell for cell in sections(path)["Explore"] if "explorer" in tags(cell)]
    assert re.search(r"(?s)views\.explore\(\s*draw\b.*\bdraw\(", cell.source)
    assert "claim(" in cell.source


@every_lesson
def test_no_cell_depends_on_a_name_that_another_cell_overwrites(path):
    sources = ["\n".join(cell.source for cell in pair) for pair in pairs(code_cells(path))]
    assert overwritten_names([*sources, "draw()"]) == []  # At the end, a slider moves.


@pytest.mark.parametrize(
    "sources, expected",
    [
        (["layer = 1", "print(layer)", "layer = 2"], [(1, "layer")]),
        (["n = 1\ndef f(): return n", "def g(): f()", "n = 2", "g()"], [(1, "n"), (3, "n")]),
        (["n = 1\ndef f(n): return n", "n = 2\nf(n)", "f(3)"], []),
    ],
)
def test_an_overwritten_name_is_found(sources, expected):
    assert overwritten_names(sources) == expected


@every_lesson
def test_every_claim_holds_for_the_lessons_own_numbers(path):
    """A wrong `only_if` would turn a false claim into a stored note, which nbval accepts."""
    assert NOT_FOR_YOUR_NUMBERS not in path.read_text("utf-8")


@every_lesson
def test_every_figure_has_alt_text_that_says_more_than_its_title(path):
    outputs = [output.get("data", {}) for cell in code_cells(path) for output in cell.outputs]
    figures = [data for data in outputs if "image/png" in data]
    assert figures
    for figure in figures:
        title = figure["text/plain"].removeprefix("<Figure: ").removesuffix(">")
        alt = re.search(r'<img alt="([^"]*)"', figure.get("text/html", ""))
        assert alt and len(alt[1]) > len(title) + 20, title


@every_lesson
def test_links_are_written_so_that_jupyterlab_scrolls_to_the_heading(path):
    text = "\n".join(cell.source for cell in nbformat.read(path, 4).cells)
    # JupyterLab looks for a bare "#Heading" in every open notebook, and may find a hidden one.
    assert not re.findall(r"\]\(#[^)]*\)", text), f"start these links with {path.name}"
    # It also keeps a heading's capitals, where GitHub does not. Both accept an explicit id.
    for file, anchor in re.findall(r"\]\((?!https://)([^)#]*\.md)#([^)]*)\)", text):
        assert f'<a id="{anchor}"></a>' in (path.parent / file).read_text("utf-8"), file


def prose(path):
    cells = nbformat.read(path, 4).cells
    return "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")


def test_the_finale_is_under_1900_words():
    assert len(prose(LESSONS[9]).split()) < 1900


def test_the_short_route_needs_nothing_outside_itself():
    route = {"00", *re.findall(r"(?m)^\| \*\*\[(\d\d) ", prose(LESSONS[0]))}
    assert len(route) > 1
    for path in (path for path in LESSONS if path.stem[:2] in route):
        needs = re.search(r"\*\*You need\*\*.*", prose(path))[0]
        assert set(re.findall(r"\((\d\d)_", needs)) <= route, path.name
