"""What counts as a learner's work, and files that cannot be run."""

import json
import os

import pytest

from helpers.grading import files
from helpers.grading.submissions import find_class
from helpers.labbook.exercises import LABS
from helpers.labbook.notebook_files import holds_work
from helpers.labbook.working_copy import WorkingCopy
from tests.material import ELECTIVES, LESSONS, SOLUTIONS

from .folders import (
    LAB,
    blank,
    found_in,
    grade,
    labs_by_learner,
    notebook,
    put,
    released_solution,
    stub,
    zipped,
)


def test_an_untouched_clone_passes_nothing_and_runs_nothing(tmp_path, capsys):
    WorkingCopy(tmp_path / "class" / "dan").add_missing()
    source = {"dan/helpers/labbook/a.py": b"", "dan/tests/lab01.ipynb": stub(1)}
    source |= {"dan/env/pyvenv.cfg": b"", "dan/env/lab01.ipynb": stub(1)}
    statuses, _ = grade(tmp_path, source | {"dan/.ipynb_checkpoints/a.ipynb": stub(1)})
    assert list(statuses) == ["dan"] and set(statuses["dan"]) == {"not attempted"}
    printed, progress = capsys.readouterr()
    assert f"dan  0 labs (and {len(LABS)} untouched)" in printed and "Notes" not in printed
    assert "Running 0 notebooks" in progress


def test_lessons_and_solutions_are_no_work_under_any_name(tmp_path):
    course = [*LESSONS, *ELECTIVES, *SOLUTIONS]
    copies = {f"eve/{number}_x.ipynb": path.read_bytes() for number, path in enumerate(course)}
    copies["lab01.ipynb"] = copies["fay_lab01.ipynb"] = notebook(*released_solution())
    copies[f"gil/labs/solutions/{LAB}.ipynb"] = notebook(*released_solution(), "print('edited')")
    copies[f"notebooks/{LESSONS[0].name}"] = LESSONS[0].read_bytes()
    found = found_in(tmp_path, copies | {"ana.ipynb": stub(1)})
    assert labs_by_learner(found) == {"ana": [1], "eve": [], "fay": [], "gil": []}
    assert "fay_lab01.ipynb is the course's own solution. It is not graded." in found.notes


def test_an_edited_solution_is_graded_with_a_note(tmp_path):
    found = found_in(tmp_path, {"ana.ipynb": notebook(*released_solution(), "print(1)")})
    assert labs_by_learner(found) == {"ana": [1]} and "BEGIN SOLUTION" in found.notes[0]


def test_a_changed_blank_is_not_blank(tmp_path):
    changed = blank().replace(b"raise NotImplementedError", b"return 1", 1)
    found = found_in(tmp_path, {"ana.ipynb": blank(), "ben.ipynb": changed})
    assert [submission.notebook.blank for submission in found.submissions] == [True, False]


@pytest.mark.parametrize(
    ("source", "tags", "is_work"),
    [
        ("print('anything')", ["colab-install"], False),
        (
            'import sys\n\n# For Colab.\nif "google.colab" in sys.modules:\n    %pip install x',
            [],
            False,
        ),
        ("if 'google.colab' in sys.modules: ...\r\n", [], False),
        ('if "google.colab" in sys.modules:\n    pass\nmine = 1', [], True),
    ],
)
def test_the_cell_that_installs_on_colab_is_no_work(tmp_path, source, tags, is_work):
    def with_the_cell(content):
        loaded = json.loads(content)
        loaded["cells"].insert(
            1, {"cell_type": "code", "source": source, "metadata": {"tags": tags}}
        )
        return json.dumps(loaded).encode()

    copies = {"ana.ipynb": blank(), "ben.ipynb": SOLUTIONS[0].read_bytes()}
    ana, ben = found_in(tmp_path, {k: with_the_cell(v) for k, v in copies.items()}).submissions
    assert (source in ana.notebook.code) == bool(ben.notebook.code) == is_work
    assert holds_work(tmp_path / "class" / "ana.ipynb") == (not ana.notebook.blank) == is_work


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings(tmp_path, encoding):
    text = notebook("# café\r\ncheck('chunk_sizes', f)").decode().replace("\n", "\r\n")
    [found] = found_in(tmp_path, {"ana.ipynb": text.encode(encoding)}).submissions
    assert found.notebook.code == ["# café\ncheck('chunk_sizes', f)"]


UNREADABLE = [
    ("a_lab02.ipynb", b"", [2], "damaged"),
    ("a.ipynb", stub(1)[:-5], [1], "damaged"),
    ("a.ipynb", b"[1]", [], "not a notebook"),
    ("a.ipynb", json.dumps({"cells": [{"cell_type": "code", "source": 3}]}).encode(), [], "not a"),
    ("a.ipynb", stub(1, mark="é").decode().encode("cp1252"), [1], "not in UTF-8"),
    ("a.ipynb", notebook("print(1)"), [], "no exercise"),
    (f"a_{LAB}.ipynb", b" " * (files.MOST_BYTES + 1), [1], "the limit is 20"),
    (f"a_{LAB}.html", b"<html>", [1], "Only .ipynb"),
    ("a_lab01.ipynb - Colab.pdf", b"%PDF", [1], "Only .ipynb"),
    ("a_lab03.py", b"", [3], "Only .ipynb"),
    ("a_1_text.html", b"", [], "Only .ipynb"),
    ("a.zip", zipped({"x.ipynb": stub(1)})[:-9], [], "cannot be unzipped"),
    ("a.zip", zipped({"notes.txt": b""}), [], "no notebook"),
    ("a/", b"", [], "no notebook"),
]


@pytest.mark.parametrize(
    ("name", "content", "labs", "words"), UNREADABLE, ids=range(len(UNREADABLE))
)
def test_a_file_that_cannot_be_run_says_why(tmp_path, name, content, labs, words):
    found = found_in(tmp_path, {name: content, "ben.ipynb": stub(1)})
    assert labs_by_learner(found) == {"a": labs, "ben": [1]}
    assert words in found.notes[0]


def test_a_pdf_beside_its_notebook_is_no_error(tmp_path):
    found = found_in(tmp_path, {"ana_lab01.ipynb": stub(1), "ana_lab01.pdf": b"%PDF"})
    assert len(found.submissions) == 1 and not found.notes


def test_a_zip_file_writes_nothing_and_has_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MOST_UNPACKED", 2**20)
    large = stub(1) + b" " * 700_000
    deep = zipped({"a.ipynb": stub(1)})
    for _ in range(files.DEEPEST_ZIP):
        deep = zipped({"lab.zip": deep})
    archives = {
        "ana.zip": zipped({"../../outside.ipynb": stub(1), f"{tmp_path}/b.ipynb": stub(2)}),
        "ben.zip": zipped({"lab01.ipynb": large, "lab02.ipynb": large}),
        "cy.zip": deep,
    }
    found = found_in(tmp_path, archives)
    assert sorted(path.name for path in tmp_path.rglob("*")) == sorted([*archives, "class"])
    assert labs_by_learner(found)["ana"] == [1, 2]
    assert "unpacks to more than 1 MiB" in found.notes[0] and "inside 3 other" in found.notes[1]


@pytest.mark.skipif(os.name == "nt", reason="links need special rights on Windows")
def test_a_link_to_a_classmates_file_is_not_followed(tmp_path):
    folder = put(tmp_path, {"ana/lab01.ipynb": stub(1), "ben/": b""})
    (folder / "ben" / "lab01.ipynb").symlink_to(folder / "ana" / "lab01.ipynb")
    (folder / "ben" / "loop").symlink_to(folder)
    assert find_class(folder).notes == [
        "ben/lab01.ipynb cannot be graded: it is a link to another file."
    ]
