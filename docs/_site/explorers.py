"""A Sphinx extension: explorers that need no kernel, since each state is drawn beforehand.

A lesson's pictures are in `_explorers/` in the site, with a file `states.json`. That folder is
also the cache. It is drawn again when the code, the `helpers` package or a library has changed.
"""

import hashlib
import html
import json
import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cells
from needed import needed_code
from sphinx.application import Sphinx
from sphinx.config import ENUM
from sphinx.errors import ExtensionError
from sphinx.util import logging

import helpers

MOST_PROCESSES = 4  # Each one loads PyTorch.


@dataclass(frozen=True)
class Job:
    code: str
    stored_alt: str
    every: bool
    tools: str
    folder: Path

    @property
    def key(self) -> str:
        inputs = [self.code, self.stored_alt, self.every, self.tools]
        return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()

    def is_done(self) -> bool:
        if not (path := self.folder / "states.json").exists():
            return False
        saved = json.loads(path.read_text("utf-8"))
        pictures = (self.folder / state["file"] for state in saved["states"].values())
        return saved["key"] == self.key and all(picture.exists() for picture in pictures)

    def run(self) -> None:
        from states import draw_states  # Only the drawing processes need PyTorch for this.

        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        drawn = draw_states(self.code, self.stored_alt, self.every, self.folder)
        # The file appears whole and last, so an interrupted build leaves no false cache.
        (draft := self.folder / "draft").write_text(json.dumps(drawn | {"key": self.key}), "utf-8")
        draft.replace(self.folder / "states.json")


def _folder(lesson: str) -> str:
    return f"_explorers/{Path(lesson).name}"


def _tools_digest() -> str:
    """Everything outside a lesson that its pictures depend on."""
    digest = hashlib.sha256(Path(__file__).with_name("states.py").read_bytes())
    for path in sorted(Path(helpers.__file__).parent.rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            digest.update(path.read_bytes())
    libraries = "torch", "torchvision", "numpy", "matplotlib"
    return " ".join([digest.hexdigest(), *map(version, libraries)])


def _job(app: Sphinx, lesson: str, tools: str) -> Job:
    notebook = cells.read(app, lesson)
    explorer = notebook.cells[index := cells.explorer_index(notebook)]
    earlier = [cell.source for cell in notebook.cells[:index] if cell.cell_type == "code"]
    if not (stored := cells.figures(explorer)):
        raise ValueError("its cell stores no figure: run the lesson, and save it")
    code, every = needed_code(earlier, explorer.source), app.config.explorer_states == "all"
    return Job(code, cells.alt_text(stored[0]), every, tools, Path(app.outdir, _folder(lesson)))


def _draw_outdated(app: Sphinx, *_: object) -> list[str]:
    """Draw what the cache lacks, and return the pages that Sphinx must therefore read again."""
    tools, jobs = _tools_digest(), {}
    for lesson in cells.lessons(app):
        try:
            job = _job(app, lesson, tools)
        except (SyntaxError, ValueError) as error:
            raise ExtensionError(f"The explorer of {lesson}: {error}") from error
        if not job.is_done():
            jobs[lesson] = job

    processes = min(os.cpu_count() or 1, MOST_PROCESSES)
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        running = {pool.submit(job.run): lesson for lesson, job in jobs.items()}
        for done in as_completed(running):
            if (failure := done.exception()) is not None:
                pool.shutdown(cancel_futures=True)
                raise ExtensionError(f"The explorer of {running[done]}: {failure}") from failure
            logging.getLogger(__name__).info(f"drew the explorer of {running[done]}")
    return list(jobs)


def _drawn(app: Sphinx, lesson: str) -> dict[str, Any]:
    return json.loads(Path(app.outdir, _folder(lesson), "states.json").read_text("utf-8"))


def _first_state(drawn: dict[str, Any]) -> dict[str, Any]:
    return drawn["states"][",".join(map(str, drawn["start"]))]


def first_picture(app: Sphinx, lesson: str) -> str:
    """The path of the picture that a lesson's explorer starts with, from the site's top folder."""
    return f"{_folder(lesson)}/{_first_state(_drawn(app, lesson))['file']}"


def explorer_html(app: Sphinx, lesson: str, page: str) -> str:
    """A lesson's explorer, for `page`. This is its first picture, and explorer.js adds the rest."""
    first = _first_state(drawn := _drawn(app, lesson))
    folder = f"{cells.root_from(page)}{_folder(lesson)}/"
    data = json.dumps(drawn | {"folder": folder}).replace("<", "\\u003c")  # No "</script>" in it.
    return (
        f'<div class="explorer"><script type="application/json">{data}</script>'
        f'<img src="{folder}{first["file"]}" alt="{html.escape(first["alt"])}" '
        f'width="{first["width"]}" height="{first["height"]}">'
        "<noscript><p>This figure has controls, which need JavaScript.</p></noscript></div>"
    )


def setup(app: Sphinx) -> None:
    # "checked" is for a quick build: see `states.draw_states`.
    app.add_config_value("explorer_states", "all", "env", types=ENUM("all", "checked"))
    app.add_css_file("explorer.css")
    app.add_js_file("explorer.js")
    app.connect("env-get-outdated", _draw_outdated)
