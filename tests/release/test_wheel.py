import subprocess

from tests.material import ROOT
from tests.test_links import LINK, PAGES


def run(environ, folder, *command):
    done = subprocess.run(command, cwd=folder, env=environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_installed_course(environ, tmp_path):
    home = run(environ, tmp_path, "python", "-c", "import helpers; print(helpers.__file__)")
    assert "site-packages" in home and str(ROOT) not in home
    assert "kept 0" in run(environ, tmp_path, "batchlab", "start", "my course", "--no-open")

    course = tmp_path / "my course"
    for page, text in PAGES.items():
        copy = course / page.relative_to(ROOT)
        assert copy.is_file()
        assert [file for file, _ in LINK.findall(text) if not (copy.parent / file).exists()] == []

    (lab := course / "labs" / "01_dataparallel_chunking.ipynb").write_text("my work")
    assert "Copied 0" in run(environ, tmp_path, "batchlab", "start", "my course", "--no-open")
    assert lab.read_text() == "my work"

    assert "TROUBLE" not in run(environ, course, "batchlab", "doctor")
    lesson = "notebooks/05_batchnorm_per_device.ipynb"  # It needs the data, and real ranks.
    run(environ, course, "python", "-m", "pytest", "--nbval", "--nbval-current-env", lesson)
