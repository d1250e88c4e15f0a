"""Every exercise tells right from wrong. That the solutions pass is nbval's to show."""

import re

import pytest

from helpers import check
from helpers.labbook.copies import learners_source
from helpers.labbook.exercises import LABS, catalogue, ids_in
from tests import material

from .answers import ALSO_RIGHT, BROKEN, RIGHT, WRONG

SOLUTIONS = material.ROOT / "labs" / "solutions"


def code_cells(lab):
    return [cell.source for cell in material.code_cells(SOLUTIONS / f"{lab}.ipynb")]


def answer(id, change):
    imports, *cells = code_cells(catalogue()[id].lab)
    [source] = [cell for cell in cells if f"def {id}(" in cell]
    if callable(change):
        source = change(source)
    elif isinstance(change, str):
        source = change
    else:
        for old, new in change:
            assert old in source
            source = source.replace(old, new)
    exec(f"{imports}\n{source}", namespace := {"__name__": "__main__"})
    return namespace[id]


@pytest.mark.parametrize(
    ("id", "change"),
    [(id, RIGHT[id]) for id in catalogue()] + ALSO_RIGHT,
    ids=lambda value: str(value)[:20],
)
def test_a_differently_written_answer_passes(id, change):
    result = check(id, answer(id, change))
    assert result.passed, result


@pytest.mark.parametrize("id", catalogue())
def test_wrong_answers_fail_with_their_misconception(id):
    wrong = WRONG[id] + [(learners_source, BROKEN[id])] if id in BROKEN else WRONG[id]
    assert len(wrong) >= 2
    for change, words in wrong:
        result = check(id, answer(id, change))
        assert result.status == "failed" and words in result.feedback, result
        assert result.figure is None or result.figure.png()


@pytest.mark.parametrize("id", catalogue())
def test_nonsense_gets_feedback_and_a_stub_is_not_attempted(id):
    for nonsense in (lambda *_: None, lambda *_: "text", lambda *_: [[-1.5]], lambda: 1 / 0):
        result = check(id, nonsense)
        assert result.status == "failed" and result.feedback.startswith("With "), result
    if id not in BROKEN:
        assert check(id, answer(id, learners_source)).status == "not attempted"


@pytest.mark.parametrize("lab", LABS)
def test_a_lab_checks_its_exercises_and_has_a_broken_function(lab):
    cells, ids = code_cells(lab), ids_in(lab)
    assert re.findall(r'check\("(\w+)"', "\n".join(cells)) == ids and cells[-1] == "summary()"
    assert len(ids) in (3, 4) and set(ids) & set(BROKEN)
    assert all(len(catalogue()[id].hints) in (2, 3) for id in ids)


def test_released_ids_never_change():
    assert set(RIGHT) <= set(catalogue())
