import os
import tempfile

import psutil
import pytest

from helpers.workers.caller.warm_pool import pool
from helpers.workers.startup import START_METHOD, start_method

from .support import is_warm, leftovers, settled_pool


@pytest.fixture(params=["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def method(request, monkeypatch):
    """Run a test on the Linux path, and on the path that macOS and Windows take."""
    if request.param == "spawn":
        monkeypatch.setenv(START_METHOD, "spawn")
    elif start_method("gloo") != "fork":
        pytest.skip("ranks are forked only on Linux")
    return request.param


@pytest.fixture(autouse=True, scope="package")
def no_warm_ranks_for_other_folders():
    yield
    pool.close()


@pytest.fixture(autouse=True)
def nothing_is_left_behind(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("t")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    before = set(psutil.Process().children(recursive=True))
    yield
    # Every warm rank that lives is an idle one, which the pool knows of.
    idle = {process.pid for process in settled_pool().idle}
    assert {p.pid for p in psutil.Process().children() if is_warm(p) and p not in before} <= idle
    assert leftovers(psutil.Process()) - before == set()
    assert [name for name in os.listdir(folder) if not name.startswith("torchinductor")] == []
