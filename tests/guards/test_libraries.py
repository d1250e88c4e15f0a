"""Each guard for a library meets the real library, in a process that the kernel restricts too."""

import os
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from pytest import importorskip

from tests.material import ROOT
from tests.rehearsal.script import contents

pytestmark = pytest.mark.slow
START = """
import pathlib, runpy, sys
from helpers.guards import guarding, kernel
guard = guarding.guard_process(pathlib.Path(sys.argv[1]), kernel.has_landlock())
sys.path.insert(0, "")
runpy.run_path("script.py", {"guard": guard, "explain_error": guarding.explain_error})
"""


@pytest.fixture
def run(tmp_path_factory):
    def run(script):
        Path("script.py").write_text(textwrap.dedent(script))
        before, scratch = contents(Path.cwd()), tmp_path_factory.mktemp("s").resolve()
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
        command = [sys.executable, "-c", START, scratch]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        assert contents(Path.cwd()) == before
        return scratch

    return run


def largest_copy(scratch):
    return max(file.stat().st_size for file in scratch.rglob("*") if file.is_file())


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_reading_a_database_and_a_large_array_copies_nothing(journal, run):
    with closing(sqlite3.connect("b c.db")) as database:
        database.executescript(f"pragma journal_mode={journal}; create table t as select 7;")
    np.memmap("tokens.bin", mode="w+", shape=2**27)[5] = 7
    scratch = run("""
        import sqlite3, numpy as np
        database = sqlite3.connect("file:b%20c.db?mode=ro", uri=True)
        assert database.execute("select * from t").fetchall() == [(7,)]
        tokens = np.memmap("tokens.bin")
        tokens[6] = 1
        assert tokens[5:7].tolist() == [7, 1]
    """)
    assert largest_copy(scratch) < 1000


def test_writing_to_a_database_whose_last_rows_are_in_its_log(run):
    with closing(sqlite3.connect("b.db")) as database:
        database.executescript("pragma journal_mode=wal; create table t as select 7;")
        run("""
            import sqlite3
            sqlite3.connect("b.db").executescript("insert into t values (8)")
            reader = sqlite3.connect("file:b.db?mode=ro", uri=True)
            assert reader.execute("select * from t").fetchall() == [(7,), (8,)]
        """)


def test_lmdb(run):
    with importorskip("lmdb").open("data") as data, data.begin(write=True) as rows:
        rows.put(b"a", b"1")
    run("""
        import lmdb
        with lmdb.open("data", readonly=True) as data:
            assert data.begin().get(b"a") == b"1" and not list(guard.scratch.rglob("*.mdb"))
        for folder in ("data", "new"):
            with lmdb.open(folder) as data, data.begin(write=True) as rows:
                rows.put(b"a", b"2")
            with lmdb.open(folder, readonly=True) as data:
                assert data.begin().get(b"a") == b"2"
    """)


@pytest.mark.parametrize(
    ("library", "write", "read"),
    [
        ("h5py", "h5py.File(f, 'w').create_dataset('x', data=x).file.close()", "h5py.File(f)['x']"),
        ("cv2", "cv2.imwrite(f, x)", "cv2.imread(f, 0)"),
        (
            "pyarrow.parquet",
            "pyarrow.parquet.write_table(pyarrow.table({'x': x[0]}), f)",
            "[pyarrow.parquet.read_table(f)['x']]",
        ),
    ],
)
def test_a_native_writer_and_its_reader(library, write, read, run):
    importorskip(library)
    Path("real.png").write_text("real")
    run(f"""
        import {library}, numpy as np
        f, x = "real.png", np.uint8([[1, 2]])
        {write}
        assert np.array({read}).tolist() == [[1, 2]]
    """)


def test_an_installed_wandb_is_itself_but_off(run, server, monkeypatch):
    importorskip("wandb")
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    run("""
        import os, torch, wandb
        wandb.login(key="x" * 40)
        with wandb.init(mode="online", config={"lr": 0.5}) as run:
            assert run.disabled and wandb.config.lr == 0.5 and not wandb.run.resumed
            torch.save(1, os.path.join(wandb.run.dir, "a.pt"))
            wandb.log({"loss": 1})
    """)
    assert server.seen == []


def test_an_installed_mlflow_logs_to_the_scratch_folder(run, server):
    importorskip("mlflow")
    run(f"""
        import mlflow
        mlflow.set_tracking_uri({server.url!r})
        mlflow.set_experiment("mine")
        with mlflow.start_run() as run:
            mlflow.log_metric("loss", 1)
            mlflow.log_artifact("script.py")
        assert mlflow.get_run(run.info.run_id).data.metrics == {{"loss": 1}}
        assert mlflow.trace(lambda: 3)() == 3
    """)
    assert server.seen == []


def test_a_missing_tracker_is_faked_only_for_code_that_needs_it(run):
    Path("aim").mkdir()
    Path("aim/__init__.py").write_text("mine = 1")
    run("""
        import aim, contextlib, importlib.util, os, torch
        assert aim.mine == 1 and not importlib.util.find_spec("trackio")
        try:
            import neptune
            raise SystemExit("it was faked")
        except (ImportError, AssertionError):
            pass
        with contextlib.suppress(ImportError):
            from dvclive import Live
            raise SystemExit("it was faked")

        import trackio
        from dagshub.tasks import Task, trace
        run = trackio.init(config={"lr": 0.5})
        assert trackio.config.lr == run.config["lr"] == 0.5 and not trackio.run.resumed
        torch.save(1, os.path.join(trackio.run.dir, "a.pt"))
        assert Task.init().connect({"lr": 1}) == {"lr": 1}
        assert trace(lambda: 3)() == trace(name="x")(lambda: 3)() == 3
        try:
            1 + trackio.run.summary["best"]
        except TypeError as error:
            assert "Install the tracker" in explain_error(error)
        else:
            raise SystemExit("no error")
    """)
