"""Running submissions. Most of them are copies of the first release's lab 01."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from helpers.grading import running
from helpers.labbook.exercises import LABS, ids_in
from helpers.processes.trees import is_alive
from tests.material import SOLUTIONS, code_cells

from .folders import COMBINE, arguments, blank, grade, notebook, put, read_csv, solved, untouched

pytestmark = pytest.mark.slow
PASSED, FAILED, NOT_ATTEMPTED, ERROR = "passed", "failed", "not attempted", "error"


def reasons(rows):
    return {row["learner"]: row["reason"] for row in rows if row["exercise"] == "combine_losses"}


def test_a_class(tmp_path, capsys):
    odd = ["open('scratch.txt', 'w')", "1 / 0", "input()", "%ls", "%matplotlib inline", "exit()"]
    wrong_later = "def combine_losses(means, sizes):\n    return means.mean()"
    beside = [cell for cell in untouched() if "def combine_losses" in cell][0]
    beside += f"\ndef mine(means, sizes):\n    {COMBINE}\ncheck('combine_losses', mine)"
    break_a_check = (
        f"import helpers.labbook.exercises.lab_{LABS[0]} as lab; lab.combine_losses = int"
    )
    own_module = "from my_model import weigh\nscale = weigh(1)\n"
    first, *cells = solved(COMBINE, f"{COMBINE} * scale")
    files = {
        "shuffled/final (2).ipynb": notebook(*reversed([*odd, *solved()])),
        "wrong.ipynb": notebook(*solved(COMBINE, "return means.mean()")),
        "rebound.ipynb": notebook(*solved(), "chunk_sizes = chunk_sizes(10, 4)"),
        "edited.ipynb": notebook(*solved(), wrong_later),
        "renamed.ipynb": notebook(*untouched(), beside),
        "untouched.ipynb": notebook(*untouched()),
        "typo/batchlab/labs/lab01.ipynb": notebook(*solved(COMBINE, "return (means")),
        "typo/labs/lab01.ipynb": blank(),
        "dies.ipynb": notebook("import os; os._exit(1)", *solved(COMBINE, "import os; os.abort()")),
        "cut.ipynb": notebook(*solved())[:-50],
        "unlucky.ipynb": notebook(break_a_check, *solved()),
        "module.ipynb": notebook(own_module + first, *cells),
        "inner.ipynb": notebook(*solved(COMBINE, f"import my_model; {COMBINE}")),
        "file.ipynb": notebook(*solved(COMBINE, f"open('cfg.json'); {COMBINE}")),
        "latest.ipynb": notebook("K = 10**0", *solved(COMBINE, f"{COMBINE} * K"), "K = 2"),
    }
    statuses, rows = grade(tmp_path, files)
    assert statuses == {
        "shuffled": [PASSED] * 3,
        "wrong": [PASSED, FAILED, PASSED],
        "rebound": [PASSED] * 3,
        "edited": [PASSED, FAILED, PASSED],
        "renamed": [NOT_ATTEMPTED, PASSED, NOT_ATTEMPTED],
        "untouched": [NOT_ATTEMPTED] * 3,
        "typo": [PASSED, ERROR, PASSED],
        "dies": [PASSED, FAILED, PASSED],
        "cut": [ERROR] * 3,
        "unlucky": [PASSED, ERROR, PASSED],
        "module": [PASSED, ERROR, PASSED],
        "inner": [PASSED, ERROR, PASSED],
        "file": [PASSED, ERROR, PASSED],
        "latest": [PASSED, FAILED, PASSED],
    }
    why = reasons(rows)
    assert "SyntaxError" in why["typo"] and "ended the kernel" in why["dies"]
    assert "damaged" in why["cut"] and "short chunk" in why["wrong"]
    assert "No module named 'my_model'" in why["module"] and "my_model" in why["inner"]
    folder = tmp_path / "class"
    kept = {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*.*")}
    assert kept == files
    printed = capsys.readouterr().out
    assert printed.startswith("Found 14 learners:")
    assert "Hardest for the class:\n  combine_losses        3 of 8 passed" in printed


def test_every_solution_passes_and_every_starter_is_not_attempted(tmp_path):
    files = {}
    for path in SOLUTIONS:
        cells = [cell.source.replace("### BEGIN SOLUTION", "") for cell in code_cells(path)]
        files[f"ana/{path.name}"] = notebook(*cells)
        files[f"ben/{path.name}"] = blank(path.stem).replace(b"My prediction:*", b"I think")
    for lab in LABS[:10]:
        files[f"released/{lab}.ipynb"] = notebook(*untouched(lab))
    statuses, rows = grade(tmp_path, files)
    total = sum(len(ids_in(lab)) for lab in LABS)
    assert statuses["ana"] == [PASSED] * total, [row for row in rows if row["reason"]]
    assert statuses["ben"] == [NOT_ATTEMPTED] * total
    assert set(statuses["released"]) - {"missing"} == {NOT_ATTEMPTED}


def test_limits_cost_only_the_exercise_that_passes_them(tmp_path):
    # It stops by itself at 3 GiB, so that a limit that fails does no harm.
    growing = (
        "held = [b'x' * 2**25 + bytes(__import__('time').sleep(0.02) or 1) for _ in range(96)]"
    )
    statuses, rows = grade(
        tmp_path, {"big.ipynb": notebook(*solved(COMBINE, growing))}, "--memory=1"
    )
    assert statuses["big"] == [PASSED, FAILED, PASSED]
    assert "more than 1 GiB of memory" in reasons(rows)["big"]

    endless = notebook(*solved(COMBINE, "while True: __import__('time').sleep(1)"))
    (tmp_path / "class" / "big.ipynb").unlink()
    statuses, rows = grade(tmp_path, {"slow.ipynb": endless}, "--timeout=15")
    assert statuses["slow"] == [PASSED, FAILED, PASSED]
    assert "still running after 15 s" in reasons(rows)["slow"]


def test_installs_are_skipped_and_the_rest_of_their_cell_runs(tmp_path):
    log = (tmp_path / "installs.txt").as_posix()
    installs = [
        f"%pip --version > {log}",
        f"%conda --version > {log}",
        f"!pip --version > {log}",
        f"!{{sys.executable}} -m pip --version > {log}",
        f"said = !pip3 --version > {log}",
        f"!echo yes > {log}.other",
    ]
    first, *cells = solved()
    further = f"pip --version > {log}", f"%%bash\npip --version > {log}"
    submission = notebook("\n".join(["import sys", *installs, first]), *further, *cells)
    # On Colab's own machines the condition is true, so only leaving the cell out is safe.
    writes = f"open('{log}', 'w')"
    colab = [
        {"source": "import sys; sys.modules['google.colab'] = sys"},
        {"source": writes, "metadata": {"tags": ["colab-install"]}},
        {"source": f'import sys\nif "google.colab" in sys.modules:\n    {writes}'},
    ]
    loaded = json.loads(submission)
    loaded["cells"] += [cell | {"cell_type": "code"} for cell in colab]
    submission = json.dumps(loaded).encode()
    assert grade(tmp_path, {"ana.ipynb": submission})[0] == {"ana": [PASSED] * 3}
    assert [path.name for path in tmp_path.glob("installs*")] == ["installs.txt.other"]


def test_a_notebook_leaves_nothing_for_the_next(tmp_path):
    spoils = (
        "import math, torch; math.ceil = math.floor; open('math.py', 'w'); torch.Tensor.sum = 0"
    )
    files = {"ana.ipynb": notebook(*solved(), spoils), "ben.ipynb": notebook(*solved())}
    assert grade(tmp_path, files, "--jobs=1")[0]["ben"] == [PASSED] * 3


def test_new_pythons_as_on_macos_and_windows(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("BATCHLAB_START_METHOD", "spawn")
    files = {"ana.ipynb": notebook(*solved(COMBINE, "return means.mean()"))}
    put(tmp_path, {"cache": b"a file, so that no result can be saved"})
    assert grade(tmp_path, files)[0] == {"ana": [PASSED, FAILED, PASSED]}
    assert "cannot be saved" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["", "spawn"])
def test_a_kernel_that_dies_as_it_starts_is_an_error_and_is_not_saved(
    tmp_path, monkeypatch, method
):
    monkeypatch.setenv("BATCHLAB_START_METHOD", method)
    monkeypatch.setattr(running, "_IMPORT", "raise SystemExit; ")
    statuses, rows = grade(tmp_path, {"ana.ipynb": notebook(*solved()), "ben.ipynb": blank()})
    assert statuses == {"ana": [ERROR] * 3, "ben": [NOT_ATTEMPTED] * 3}
    assert "as it started" in reasons(rows)["ana"] and not (tmp_path / "cache").exists()


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send Ctrl-C to one process")
@pytest.mark.parametrize("how", ["SIGINT", "SIGKILL"])
def test_an_interrupt_loses_no_grade_and_leaves_no_process(tmp_path, how):
    runs, go_on = tmp_path / "runs.txt", tmp_path / "go on"
    runs.touch()

    def counted(name):
        return f"with open({str(runs)!r}, 'a') as runs: runs.write('{name} ')"

    waits = f"import os, time\nwhile not os.path.exists({str(go_on)!r}): time.sleep(0.1)"
    files = {
        "ana.ipynb": notebook(counted("ana"), *solved()),
        "ben.ipynb": notebook(
            "import helpers; helpers.prepare()", counted("ben"), waits, *solved()
        ),
    }
    put(tmp_path / "class", files)
    # A shell starts a background job with Ctrl-C ignored, and Python would inherit that.
    program = "import signal, sys, helpers.cli as c; signal.signal(2, signal.default_int_handler); "
    command = [sys.executable, "-c", f"{program}sys.exit(c.main())"]
    with subprocess.Popen([*command, *arguments(tmp_path, "--jobs=1")]) as grader:
        while "ben" not in runs.read_text():
            assert grader.poll() is None
            time.sleep(0.1)
        started = psutil.Process(grader.pid).children(recursive=True)
        grader.send_signal(getattr(signal, how))
    deadline = time.monotonic() + 60
    while any(map(is_alive, started)):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    if how == "SIGINT":
        assert grader.returncode == 130
        statuses = [row["status"] for row in read_csv(tmp_path / "grades.csv")]
        assert statuses == [PASSED] * 3 + [ERROR] * 3

    go_on.touch()
    statuses, _ = grade(tmp_path, {"late.ipynb": notebook(counted("late"), *solved())}, "--jobs=1")
    assert statuses == dict.fromkeys(["ana", "ben", "late"], [PASSED] * 3)
    assert runs.read_text() == "ana ben ben late "
    if how == "SIGINT":
        grade(tmp_path, {})
        assert runs.read_text() == "ana ben ben late "
        grade(tmp_path, {}, "--fresh", "--jobs=1")
        assert runs.read_text() == "ana ben ben late ana ben late "
