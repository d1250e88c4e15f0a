import sys

import nbformat
import pytest
import torch
from nbclient import NotebookClient
from torch import nn

from helpers import check, hint
from helpers.usercode.generators import random_state

from .answers import answer


def test_feedback_is_the_first_failing_case_with_a_figure():
    result = check("chunk_sizes", lambda batch, devices: [batch // devices] * devices)
    assert repr(result).splitlines() == [
        "chunk_sizes: failed.",
        "With batch=5, devices=2:",
        "  expected [3, 2]",
        "  got      [2, 2]",
        'For a hint, run hint("chunk_sizes").',
    ]
    assert not result and result.figure.title == "Where the samples go"


@pytest.mark.parametrize(
    ("id", "function", "words"),
    [
        ("chunk_sizes", lambda *_: None, "`return` missing"),
        ("chunk_sizes", lambda *_: 2, "should be a list, not int"),
        ("chunk_sizes", lambda *_: [][0], "IndexError: list index out of range\n  in <lambda>"),
        ("chunk_sizes", lambda *_: sys.exit(), "SystemExit"),
        ("chunk_sizes", [2, 2], "without calling it"),
        ("per_device_norm", lambda x, _: x.T, "shape should be (4, 1), not (1, 4)"),
        ("chunk_sizes", lambda *_: torch.ones(2, device="meta"), "cannot be read"),
        ("serial_fraction", lambda *_: torch.nan, "got      nan"),
        ("chunk_sizes", lambda *_: nn.Module()(1), "NotImplementedError"),
        pytest.param(
            "average_gradients", lambda _: {}["key"], "KeyError: 'key'", marks=pytest.mark.slow
        ),
    ],
)
def test_a_mistake_is_named(id, function, words):
    state = random_state()
    assert words in check(id, function).feedback and random_state() == state


@pytest.mark.slow
def test_the_verdict_shows_once_wherever_check_stands_in_a_cell():
    call = 'check("chunk_sizes", lambda *_: None)'
    cells = [f"from helpers import check\n{call}", f"result = {call}\nprint()", "result"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    for cell in NotebookClient(notebook).execute().cells:
        assert str(cell.outputs).count("chunk_sizes: failed.") == 1


def test_an_unknown_id_lists_the_near_ones():
    for call in (lambda: check("chunk_size", print), lambda: hint("chunksizes")):
        with pytest.raises(ValueError, match="Did you mean: chunk_sizes"):
            call()


def test_hints(capsys):
    hint("chunk_sizes")
    assert "Hint 1 of 3" in (printed := capsys.readouterr().out) and "level=2" in printed
    with pytest.raises(ValueError, match="level 1 to 3"):
        hint("chunk_sizes", level=4)


def test_a_further_case_shows_no_values_and_no_prints(capsys):
    def table(width, layers):
        print(width)
        return {6: 3, 10: 6, 20: 13, 33: 24}[width]

    result = check("break_even", table)
    assert capsys.readouterr().out.split() == ["6", "10", "20", "33"]
    assert result.feedback.splitlines()[:2] == [
        "With a wider model (a further case, whose values are not shown):",
        "  it raised KeyError: ...",
    ]


@pytest.mark.slow
def test_a_further_case_drops_what_the_ranks_print(capsys):
    def noisy(model):
        print("world size", torch.distributed.get_world_size())
        right(model)

    right = answer("average_gradients", [])
    assert check("average_gradients", noisy).passed
    assert "world size 2" in (printed := capsys.readouterr().out) and "size 3" not in printed


def test_a_notebooks_default_dtype_does_not_matter():
    torch.set_default_dtype(torch.float64)
    try:
        assert check("break_even", answer("break_even", [])).passed
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
