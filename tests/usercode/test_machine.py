from types import SimpleNamespace

import pytest

from helpers.usercode import machine

V2 = {"memory.max": "1000", "memory.current": "700", "memory.stat": "anon 5\ninactive_file 200\n"}
V1 = {
    "memory.limit_in_bytes": "1000",
    "memory.usage_in_bytes": "700",
    "memory.stat": "total_inactive_file 200\n",
}


@pytest.mark.parametrize(
    ("line", "folder", "files", "free"),
    [
        ("0::/", "", V2, 500),
        ("0::/slurm/job/step", "slurm/job", V2, 500),
        ("4:memory:/docker/abc", "memory", V1, 500),
        ("0::/", "", V2 | {"memory.max": "max"}, 9000),
    ],
)
def test_a_limit_counts_less_what_is_in_use(line, folder, files, free, tmp_path, monkeypatch):
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (tmp_path / folder / name).write_text(text)
    (tmp_path / "own").write_text(line + "\n")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: SimpleNamespace(available=9000))
    assert machine.free_memory() == free
