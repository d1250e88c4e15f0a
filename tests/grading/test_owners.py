"""Whose each file is. In each layout, a number stands for a notebook with work on that lab."""

import unicodedata

import pytest

from helpers.cli import main
from helpers.grading.submissions import find_class
from helpers.labbook.exercises import LABS

from .folders import LAB, arguments, found_in, labs_by_learner, put, read_csv, stub, zipped

MOODLE = "assignsubmission_file"
CLEAR = {
    "names that look like other words": (
        {"Ana_New_lab01.ipynb": 1, "Ana_Main_lab01.ipynb": 1, "Li Final lab02.ipynb": 2}
        | {"Li Old lab03.ipynb": 3, "Kolab1_lab04.ipynb": 4, "Kolab2_lab05.ipynb": 5},
        {"Ana_New": [1], "Ana_Main": [1], "Li Final": [2], "Li Old": [3]}
        | {"Kolab1": [4], "Kolab2": [5]},
    ),
    "Blackboard": (
        {
            "Lab 1_ana_perez_attempt_2025-03-08-10-00-00_first.ipynb": 1,
            "Lab 1_ana_perez_attempt_2025-03-08-10-00-00.txt": 3,
            "GPU_lab_2 (DDP)_ana_perez_attempt_2025-03-15-10-00-00_other name.ipynb": 2,
            "Sheet two_ben_perez_attempt_2025-03-15-10-00-00_lab.ipynb": 2,
        },
        {"ana_perez": [1, 2], "ben_perez": [2]},
    ),
    "Canvas in Hindi and Thai": (
        {"शर्मासीता_12_345_a.ipynb": 1, "शर्मासीता_12_346_b.ipynb": 2}
        | {"ใจดีน้ำ_13_347_a.ipynb": 1, "ใจดีน้ำ_LATE_13_348_b.ipynb": 2},
        {"शर्मासीता": [1, 2], "ใจดีน้ำ": [1, 2]},
    ),
    "numbers that look like Canvas": (
        {"cs7_17_305_ana.ipynb": 1, "cs7_17_305_ben.ipynb": 2},
        {"cs7_17_305_ana": [1], "cs7_17_305_ben": [2]},
    ),
    "a folder for each learner": (
        {"Ana New/x.ipynb": 1, "Ana New/deep/y.ipynb": 2, "ben/ben_lab01_final (2).ipynb": 1},
        {"Ana New": [1, 2], "ben": [1]},
    ),
    "a folder for each lab": (
        {
            "lab01/ana.ipynb": 1,
            "lab01/ben.ipynb": 1,
            f"{LABS[1]}/ana.ipynb": 2,
            "Week 3/ben/a.ipynb": 3,
        },
        {"ana": [1, 2], "ben": [1, 3]},
    ),
    "numbered learners": (
        {"student_01.ipynb": 1, "student_02.ipynb": 1, "3/lab01.ipynb": 1},
        {"student_01": [1], "student_02": [1], "3": [1]},
    ),
    "flat": (
        {
            f"{LAB} - Ana María.ipynb": 1,
            unicodedata.normalize("NFD", "ana maría_lab2.ipynb"): 2,
            "Lab 1_olaf.IPYNB": 1,
            "j.doe.ipynb.txt": 1,
            "Copy of lab04 Kolab.ipynb": 4,
            "Ben_lab01.ipynb": 1,
            "ben_lab09.ipynb": 9,
        },
        {"Ana María": [1, 2], "olaf": [1], "j.doe": [1], "Kolab": [4], "Ben": [1, 9]},
    ),
    "student numbers": (
        {"s_lab_20231236.ipynb": 1, "s_lab_20231237.ipynb": 1, "20231238_lab01.ipynb": 1},
        {"s_lab_20231236": [1], "s_lab_20231237": [1], "20231238": [1]},
    ),
    "folders with a name and a lab": (
        {"Ben_lab01/a.ipynb": 1, "ben_lab09/b.ipynb": 9, "cy/lab01.ipynb": 1},
        {"Ben": [1, 9], "cy": [1]},
    ),
    "nbgrader": (
        {
            "submitted/ana/lab01/problem1.ipynb": 1,
            "submitted/ana/lab01/problem2.ipynb": 1,
            "submitted/bob/lab01/problem1.ipynb": 1,
            "source/lab02/problem1.ipynb": 2,
            "autograded/ana/lab02/problem1.ipynb": 2,
        },
        {"ana": [1], "bob": [1]},
    ),
    "nbgrader's exchange": (
        {"inbound/ana+ps1+2025-03-01 10.00.00 UTC+x_Y/p.ipynb": 1, "bob+ps1+2025-03-01/p.ipynb": 1},
        {"ana": [1], "bob": [1]},
    ),
    "a learner's own folder called submitted": (
        {"ana/submitted/gpu/part/a.ipynb": 1, "bob/submitted/gpu/part/a.ipynb": 1},
        {"ana": [1], "bob": [1]},
    ),
    "Canvas": (
        {
            "perezana_123_456_lab01.ipynb": 1,
            "perezana_LATE_123_901_lab02-1.ipynb": 2,
            "liwei_7_457_Copy of 01_2025_1105_x.ipynb": 1,
            "liwei_8_458_lab01.ipynb": 1,
            "LATE_anon_Xk3pQ_459_lab01.ipynb": 1,
        },
        {"perezana": [1, 2], "liwei (7)": [1], "liwei (8)": [1], "anon_Xk3pQ": [1]},
    ),
    "dates that look like Canvas": (
        {"cs7_2025_1105_ana.ipynb": 1, "cs7_2025_1105_ben.ipynb": 1},
        {"cs7_2025_1105_ana": [1], "cs7_2025_1105_ben": [1]},
    ),
    "Moodle": (
        {
            f"Ana Pérez_12345_{MOODLE}_/a.ipynb": 1,
            f"Ana Pérez_12399_{MOODLE}_/a.ipynb": 2,
            f"GPU101-Third sheet-77/Ana Pérez_12501_{MOODLE}/a.ipynb": 3,
            f"Lee_12346_{MOODLE}_lab01.ipynb": 1,
        },
        {"Ana Pérez": [1, 2, 3], "Lee": [1]},
    ),
    "Brightspace": (
        {
            "123-456 - Ana Pérez - Oct 5, 2026 1130 PM/a.ipynb": 1,
            "123-456 - Ana Pérez - Oct 6, 2026 905 AM/a.ipynb": 1,
            "123-457 - Ana Pérez - 12 okt 2026 2330 - lab02 - final.ipynb": 2,
            "124-456 - Jean-Luc Roy - Oct 5, 2026 1130 PM - lab01.ipynb": 1,
            "index.html": 1,
        },
        {"Ana Pérez": [1, 2], "Jean-Luc Roy": [1]},
    ),
    "GitHub Classroom": (
        {
            "gpu-one-submissions/gpu-one-ana-p/batchlab/labs/a.ipynb": 1,
            "gpu-one-submissions/gpu-one-lab4ever/labs/a.ipynb": 1,
            "gpu-two-submissions/gpu-two-ana-p/labs/b.ipynb": 2,
        },
        {"ana-p": [1, 2], "lab4ever": [1]},
    ),
    "copies of the course": (
        {
            f"ana/batchlab-main/batchlab/labs/{LAB} (yours 2).ipynb": 1,
            f"ana/batchlab-main/batchlab/labs/{LAB} (from the clone).ipynb": 1,
            f"ben/labs/{LAB}.ipynb": 1,
        },
        {"ana": [1], "ben": [1]},
    ),
}
DOUBTFUL = {
    "a folder for each lab, in another language": (
        {"Blatt A/ana.ipynb": 1, "Blatt A/ben.ipynb": 1, "Blatt B/cy.ipynb": 2},
        {"Blatt A/ana": [1], "Blatt A/ben": [1], "Blatt B": [2]},
        '"Blatt A" may hold several learners',
    ),
    "a folder of late work": (
        {"inbox/ana_lab01.ipynb": 1, "inbox/ben_lab02.ipynb": 2, "cy/lab01.ipynb": 1},
        {"inbox/ana": [1], "inbox/ben": [2], "cy": [1]},
        '"inbox" may hold several learners',
    ),
    "nbgrader's course folder": (
        {"gpu101/submitted/ana/intro/p.ipynb": 1, "gpu101/submitted/bob/ddp/p.ipynb": 2},
        {"ana": [1], "bob": [2]},
        '"gpu101" may hold several learners',
    ),
    "a word beside the name": (
        {"ana_lab01.ipynb": 1, "ana_lab02_final.ipynb": 2},
        {"ana": [1], "ana final": [2]},
        '"ana" and "ana final" may be one person',
    ),
    "one name, and the same lab": (
        {"Li_lab01.ipynb": 1, "lab01_li.ipynb": 1},
        {"Li (Li_lab01.ipynb)": [1], "Li (lab01_li.ipynb)": [1]},
        "share a name",
    ),
    "no name": (
        {f"Copy of {LAB}.ipynb": 1, f"{LAB}.ipynb": 1, "lab02/Untitled3.ipynb": 2},
        {f"Copy of {LAB}": [1], LAB: [1], "lab02/Untitled3": [2]},
        f'"Copy of {LAB}" names nobody',
    ),
    "one learner's copy of the course": (
        {f"labs/{LAB}.ipynb": 1, f"batchlab/labs/{LABS[1]}.ipynb": 2},
        {"class": [1, 2]},
        "names nobody",
    ),
    "one folder around the class": (
        {"spring/ana/lab01.ipynb": 1, "spring/ben/lab02.ipynb": 2},
        {"ana": [1], "ben": [2]},
        '"spring" may hold several learners',
    ),
    "groups": (
        {"monday/ana.ipynb": 1, "monday/ben.ipynb": 1, "friday/ana.ipynb": 1, "friday/cy.ipynb": 1},
        {"monday/ana": [1], "monday/ben": [1], "friday/ana": [1], "friday/cy": [1]},
        '"monday" may hold several learners',
    ),
    "a classmate's file": (
        {"ana/lab01.ipynb": 1, "by mail/ana_lab02.ipynb": 2},
        {"ana": [1], "by mail/ana": [2]},
        '"ana" and "by mail/ana" may be one person',
    ),
    "namesakes in Moodle": (
        {f"Li Wei_1_{MOODLE}/a.ipynb": 1, f"Li Wei_2_{MOODLE}/a.ipynb": 1},
        {"Li Wei (1)": [1], "Li Wei (2)": [1]},
        "share a name",
    ),
    "two spellings with the same lab": (
        {"Li Wei_lab01.ipynb": 1, "li-wei_lab01.ipynb": 1},
        {"Li Wei": [1], "li-wei": [1]},
        "may be one person",
    ),
}


def find(tmp_path, layout, as_zip):
    files = {name: stub(number) for name, number in layout.items()}
    if as_zip:
        return find_class(put(tmp_path, {"class.zip": zipped(files)}) / "class.zip")
    return found_in(tmp_path, files)


@pytest.mark.parametrize("as_zip", [False, True])
@pytest.mark.parametrize("name", CLEAR)
def test_a_clear_layout(tmp_path, name, as_zip):
    layout, expected = CLEAR[name]
    found = find(tmp_path, layout, as_zip)
    assert (labs_by_learner(found), found.owner_notes) == (expected, [])


@pytest.mark.parametrize("as_zip", [False, True])
@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_doubtful_layout_is_kept_apart_and_reported(tmp_path, name, as_zip):
    layout, expected, note = DOUBTFUL[name]
    found = find(tmp_path, layout, as_zip)
    assert labs_by_learner(found) == expected
    assert note in "\n".join(found.owner_notes)


def test_zip_files_in_a_download(tmp_path):
    own = zipped({"my work/labs/a.ipynb": stub(1), "__MACOSX/._a.ipynb": b"junk"})
    files = {
        "submissions.zip": zipped({"perezana_123_456_work.zip": own}),
        "submissions (1).zip": zipped({"perezana_123_999_b.ipynb": stub(2)}),
        "ben.zip": own,
        "cy_lab03.zip": zipped({"folder\\c.ipynb": stub(3)}),
    }
    found = found_in(tmp_path, files)
    assert labs_by_learner(found) == {"perezana": [1, 2], "ben": [1], "cy": [3]}


def test_a_lab_that_was_submitted_twice_is_reported(tmp_path):
    files = {"ana_7_100_a.ipynb": stub(1), "ana_7_101_v2.ipynb": stub(1, mark="again")}
    [note] = found_in(tmp_path, files).notes
    assert "more than once" in note and "ana_7_101_v2.ipynb" in note


def test_the_owners_file_settles_doubts(tmp_path, capsys):
    files = {"ana/lab01.ipynb": stub(1), f"Copy of {LABS[1]}.ipynb": stub(2)}
    put(tmp_path / "class", files | {"=me/a.ipynb": stub(3), "Ana P/a.ipynb": stub(4)})
    owners = tmp_path / "owners.csv"
    command = arguments(tmp_path, "--dry-run", "--owners", owners)
    assert main(command) == 0 and "Check whose work this is" in capsys.readouterr().out
    assert not (tmp_path / "grades.csv").exists() and not (tmp_path / "cache").exists()
    assert {"path": "ana/lab01.ipynb", "learner": "ana"} in read_csv(owners)
    assert main(command) == 0 and "Found 4 learners" in capsys.readouterr().out

    owners.write_text(f"sep=;\npath;learner\nCopy of {LABS[1]}.ipynb;ana\nAna P\\;ana\n;\n'=me;\n")
    assert main(command) == 0
    assert (
        capsys.readouterr().out == "Found 1 learner:\n  ana  3 labs: 01, 02, 04\n\n"
        "Notes:\n  =me is left out by the owners file.\n"
    )


def test_spaces_that_cannot_be_seen_make_no_second_learner(tmp_path, capsys):
    put(tmp_path / "class", {"a\u202fb.ipynb": stub(1), "c.ipynb": stub(2), "d.ipynb": stub(3)})
    lines = "path,learner\na b.ipynb,Ana Paz\nc.ipynb,Ana\u00a0Paz\nd.ipynb,Ana  Paz\u200b\n"
    (tmp_path / "owners.csv").write_text(lines, "utf-8")
    assert main(arguments(tmp_path, "--dry-run", "--owners", tmp_path / "owners.csv")) == 0
    assert "Found 1 learner" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"file,name\n", "must be: path,learner"),
        (b"path,learner\nanna,Ana\n", "names anna, which is not in"),
        (b"path,learner\nana,Perez, Ana\n", "quotes around"),
        (b"path,learner\nana,A\nana/,B\n", "to both"),
        ("path,learner\nana,Pérez\n".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_a_bad_owners_file_is_named(tmp_path, capsys, content, words):
    put(tmp_path, {"class/ana/a.ipynb": stub(1), "owners.csv": content})
    assert main(arguments(tmp_path, "--owners", tmp_path / "owners.csv")) == 2
    assert words in capsys.readouterr().err
