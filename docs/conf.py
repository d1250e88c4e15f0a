"""The site, from the stored notebooks and these pages: `sphinx-build -W -c docs . site`."""

import re
import shutil
from pathlib import Path

from sphinx.application import Sphinx

project = html_title = "Batch Lab"
html_show_copyright = False
html_theme = "furo"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "docs/*", "notebooks/[0-9]*", "labs/[0-9]*"]
exclude_patterns = [".*", "site", "build"]
myst_heading_anchors = 3
myst_update_mathjax = False
nb_execution_mode = "off"
autodoc_member_order = "bysource"

_SIDEBAR = {
    "Lessons": ["notebooks/*"],
    "Labs": ["labs/*"],
    "Look up": ["docs/questions", "docs/symptoms", "docs/cheatsheet"],
    "Manual": [
        *(f"docs/{page}" for page in ("install", "teaching", "gpus", "launch", "memory", "audit")),
        *("docs/api", "CONTRIBUTING"),
    ],
}


def _adapt(_: Sphinx, name: str, source: list[str]) -> None:
    """Turn JupyterLab's anchors into MyST's, and keep Sphinx's own markup out of the README."""
    source[0] = re.sub(r"(\.ipynb|\]\()#[\w-]+", lambda anchor: anchor[0].lower(), source[0])
    if name == root_doc:
        for caption, pages in _SIDEBAR.items():
            options = "```{toctree}", ":hidden:", ":glob:", f":caption: {caption}"
            source[0] += "\n".join(["", *options, "", *pages, "```", ""])


def _add_index(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        shutil.copyfile(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app: Sphinx) -> None:
    app.connect("source-read", _adapt)
    app.connect("build-finished", _add_index)
