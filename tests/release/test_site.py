import re
import subprocess
import sys

from tests.material import ROOT


def test_the_site_builds_with_no_warning_and_needs_no_network(tmp_path):
    command = [sys.executable, "-m", "sphinx", "-q", "-W", "-c", "docs", ".", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    pages = {path: path.read_text("utf-8") for path in tmp_path.rglob("*.html")}
    fetched = re.compile(r'<(?:script|img)[^>]* src="http|<link[^>]* href="http')
    assert not [path for path, html in pages.items() if fetched.search(html)]

    lessons = sorted(tmp_path.glob("notebooks/*.html"))
    assert len(lessons) == 10
    for lesson in lessons:
        assert "<img" in pages[lesson].split('<section id="explore">')[1].split("</section>")[0]
    assert "01_dataparallel_chunking.html#when-the-batch" in pages[tmp_path / "docs/questions.html"]
    assert 'id="helpers.memory.predict"' in pages[tmp_path / "docs/api.html"]
    assert "syncbatchnorm" in (tmp_path / "searchindex.js").read_text("utf-8")
    assert "Batch Lab" in pages[tmp_path / "index.html"]
