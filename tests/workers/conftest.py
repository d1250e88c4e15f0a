import os
import tempfile

import psutil
import pytest

from helpers.workers.system import START_METHOD, start_method

from .support import leftovers


@pytest.fixture(params=["fork", "spawn"])
def method(request, monkeypatch):
    """Run a test on the Linux path, and on the path that macOS and Windows take."""
    if request.param == "spawn":
        monkeypatch.setenv(START_METHOD, "spawn")
    elif start_method("gloo") != "fork":
        pytest.skip("ranks are forked only on Linux")
    return request.param


@pytest.fixture(autouse=True)
def nothing_is_left_behind(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("t")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    before = set(psutil.Process().children(recursive=True))
    yield
    assert leftovers(psutil.Process()) - before == set()
    assert [name for name in os.listdir(folder) if not name.startswith("torchinductor")] == []
