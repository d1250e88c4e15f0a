"""The CSV files, the page of answers, and the command's options. No notebook runs here."""

import json

import pytest

from helpers.cli import main
from helpers.grading import batch, results
from helpers.grading.answers import written_answers
from helpers.grading.results import Grade
from helpers.grading.submissions import Notebook
from helpers.labbook.exercises import LABS, ids_in

from .folders import LAB, arguments, blank, grade, notebook, put, read_csv, stub

RELEASED_CSV = (
    "\ufefflearner,lab,exercise,status,reason,file\r\n"
    f"ana,{LAB},chunk_sizes,passed,,ana/a.ipynb\r\n"
).encode()


def test_the_csv_keeps_its_columns_and_replaces_a_released_one(tmp_path):
    put(tmp_path, {"grades.csv": RELEASED_CSV})
    statuses, _ = grade(tmp_path, {"=1+1/a.ipynb": blank(), "Zoë/": b""})
    assert (tmp_path / "grades.csv").read_bytes().split(b"\n")[0] == RELEASED_CSV.split(b"\n")[0]
    assert statuses == {"'=1+1": ["not attempted"] * 3, "Zoë": ["missing"] * 3 + ["error"]}


def test_regrading_one_lab_loses_no_row_and_no_edit(tmp_path, capsys):
    other = f"ana,{LABS[1]},x,passed,by hand,ana/b.ipynb\r\n".encode()
    put(tmp_path, {"grades.csv": RELEASED_CSV + other})
    for _ in range(2):  # The second run changes no row, so it makes no copy.
        statuses, rows = grade(tmp_path, {"ana/a.ipynb": blank()}, "--labs=1")
    assert statuses == {"ana": ["passed"] + ["not attempted"] * 3}
    [copy] = tmp_path.glob("grades (*")
    assert rows[0]["reason"] == "by hand" and copy.read_bytes() == RELEASED_CSV + other
    assert copy.name in capsys.readouterr().err


def test_too_little_memory_is_refused_before_any_grading(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(batch, "free_memory", lambda: 1.5 * 2**30)
    put(tmp_path / "class", {"ana/a.ipynb": stub(1)})
    assert main(arguments(tmp_path, "--jobs=2")) == 2
    assert "only 1.5 GiB" in capsys.readouterr().err


def test_the_gradebook_has_a_row_for_each_learner(tmp_path):
    first, second, third = ids_in(LAB)
    marks = [
        ("ana", first, "failed"),
        ("ana", first, "passed"),
        ("ana", second, "error"),
        ("ana", second, "not attempted"),
        ("ana", third, "passed"),
    ]
    grades = [Grade(learner, LAB, id, status, "", "") for learner, id, status in marks]
    results.write_gradebook(results.complete(grades, ["ben"]), {"ana": "123"}, tmp_path / "b.csv")
    assert (tmp_path / "b.csv").read_text("utf-8-sig").splitlines() == [
        f"learner,id,{LAB},passed,out of,errors",
        "ana,123,2,2,3,1",
        "ben,,,0,3,0",
    ]


def test_labs_chooses_what_is_graded(tmp_path):
    files = {"ana_12_345_a.ipynb": blank(), "ben/a.ipynb": stub(3)}
    for _ in range(2):  # The second run replaces the first one's files.
        statuses, rows = grade(tmp_path, files, "--labs=1,02", "--gradebook", tmp_path / "b.csv")
    assert {row["lab"] for row in rows} == set(LABS[:2]) and set(statuses["ben"]) == {"missing"}
    assert [row["id"] for row in read_csv(tmp_path / "b.csv")] == ["12", ""]


@pytest.mark.parametrize("lab", LABS)
def test_every_question_of_a_blank_lab_is_found_and_unanswered(lab):
    cells = [cell for cell in json.loads(blank(lab))["cells"] if cell["cell_type"] == "markdown"]
    found = list(written_answers(Notebook([lab], markdown=[cell["source"] for cell in cells])))
    assert len(found) >= 2 * len(ids_in(lab))
    assert all(question and not answer for _, _, question, answer in found)


def test_the_page_of_answers_is_by_question_and_escaped(tmp_path):
    def answered(*cells):
        return notebook("check('chunk_sizes', f)", markdown=["## 1. Chunks <i>", *cells])

    question = "**Predict.** Is `a < b`?\n\n"
    files = {
        "ana.ipynb": answered(f"{question}*My prediction:* <script>alert(1)</script>"),
        "b&n.ipynb": answered(f"{question}*My prediction:* ...", "In my own cell"),
        "cy.ipynb": answered(f"{question}Over the label", "<details>A model answer</details>"),
        "dan.ipynb": answered(f"{question}*My prediction:* ..."),
    }
    page = put(tmp_path / "class", files) / "answers.html"
    for _ in range(2):  # The page is no submission, though it lies among them.
        assert main(arguments(tmp_path, "--dry-run", "--answers", page)) == 0
    text = page.read_text("utf-8")
    assert text.count("<b>Predict.</b> Is <code>a &lt; b</code>?") == 1
    assert "<th>ana</th><td>&lt;script&gt;alert(1)&lt;/script&gt;</td>" in text
    assert "<th>b&amp;n</th><td>In my own cell</td>" in text
    assert "<th>cy</th><td>Over the label</td>" in text and "No answer: dan<" in text
    assert "<script" not in text and "<i>" not in text


def test_bad_arguments_stop_it_before_any_grading(tmp_path, capsys):
    put(tmp_path, {"notes.csv": b"my own notes", "bad.zip": b"PK"})
    notes, new = tmp_path / "notes.csv", tmp_path / "new.csv"
    (folder := tmp_path / "empty").mkdir()
    for given, words in [
        ([tmp_path / "nowhere"], "not a folder"),
        ([tmp_path / "bad.zip"], "cannot be unzipped"),
        ([folder], "no notebook"),
        ([folder, "--timeout", "0"], "--timeout must be a positive"),
        ([folder, "--memory", "nan"], "--memory must be a positive"),
        ([folder, "--jobs", "0"], "--jobs must be a positive"),
        ([folder, "--labs", "1,99"], "--labs takes numbers"),
        ([folder, "--csv", tmp_path / "no" / "g.csv"], "folder that exists"),
        ([folder, "--csv", notes], "other than grades"),
        ([folder, "--gradebook", notes], "other than a gradebook"),
        ([folder, "--answers", notes], "other than a page"),
        ([folder, "--csv", new, "--gradebook", new], "a file of their own"),
        ([folder, "--owners", new], "Add --dry-run"),
    ]:
        assert main(["grade", *map(str, given)]) == 2
        assert words in capsys.readouterr().err
    assert notes.read_text() == "my own notes" and not new.exists()
