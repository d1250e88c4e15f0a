"""Every exercise tells right from wrong. That the solutions pass is nbval's to show."""

import os

import pytest

from helpers import check, launch
from helpers.labbook.copies import learners_source
from helpers.labbook.exercises import catalogue
from helpers.workers.caller.warm_pool import pool
from helpers.workers.startup import START_METHOD

from .answers import BROKEN, RIGHT, WRONG, answer

pytestmark = pytest.mark.slow


def each(answers):
    return [
        pytest.param(id, entry, id=f"{exercise.lab}-{id}-{number}")
        for id, exercise in catalogue().items()
        for number, entry in enumerate(answers[id])
    ]


every_exercise = pytest.mark.parametrize(
    "id", [pytest.param(id, id=f"{exercise.lab}-{id}") for id, exercise in catalogue().items()]
)


@pytest.mark.parametrize(("id", "change"), each(RIGHT))
def test_a_right_answer_passes(id, change):
    result = check(id, answer(id, change))
    assert result.passed, result


@pytest.mark.parametrize(("id", "wrong"), each(WRONG))
def test_a_wrong_answer_fails_with_its_misconception(id, wrong):
    change, words = wrong
    result = check(id, answer(id, change))
    assert result.status == "failed" and words in result.feedback, result
    assert result.figure is None or result.figure.png()


@every_exercise
def test_starter_code_is_not_attempted(id):
    result = check(id, answer(id, learners_source))
    assert result.status == "not attempted" and BROKEN.get(id, "") in result.feedback, result


@every_exercise
def test_nonsense_gets_feedback(id):
    for nonsense in (lambda *_: None, lambda *_: ["text", [-1.5]], lambda: 1 / 0):
        result = check(id, nonsense)
        assert result.status == "failed" and result.feedback.startswith("With "), result


def test_an_answers_hooks_do_not_cost_the_warm_ranks(monkeypatch, request):
    monkeypatch.setenv(START_METHOD, "spawn")
    request.addfinalizer(pool.close)
    before = launch(os.getpid, world_size=2)
    assert check("OverlapDDP", answer("OverlapDDP", [])).passed
    assert launch(os.getpid, world_size=2) == before
