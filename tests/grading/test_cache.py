"""When a saved result still holds."""

from helpers.grading.batch import Cache
from helpers.grading.running import Limits
from helpers.grading.submissions import Notebook


def key(tmp_path):
    return Cache(tmp_path / "cache", Limits()).key(Notebook(code=["x = 1"]))


def install(folder, version):
    (metadata := folder / "extra.dist-info").mkdir(exist_ok=True)
    (metadata / "METADATA").write_text(f"Name: extra\nVersion: {version}\n")


def test_a_folder_that_an_import_adds_to_the_path_changes_nothing(tmp_path, monkeypatch):
    before = key(tmp_path)
    install(tmp_path, "1")
    monkeypatch.syspath_prepend(tmp_path)  # As setuptools does with its own copies of packages.
    assert key(tmp_path) == before


def test_a_new_version_of_a_package_does(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    install(tmp_path, "1")
    before = key(tmp_path)
    install(tmp_path, "2")
    assert key(tmp_path) != before
