"""A Sphinx extension: copies of each lesson and lab that work with no other file beside them.

One is to download, and one is for Colab. Colab opens notebooks only from GitHub, so
.github/workflows/site.yml puts those copies on the branch `gh-pages`.
"""

import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cells
import nbformat
from nbformat import NotebookNode
from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.errors import ConfigError

_INSTALL_ON_COLAB = """\
# On Colab, this installs the course. Anywhere else it does nothing.
import sys

if "google.colab" in sys.modules:
    %pip install --quiet git+{address}"""
_INSTALL_IF_MISSING = """\
# This notebook needs Batch Lab. If this Python lacks it, this cell installs it, with PyTorch,
# which is a large download. To install it yourself, see {address}
from importlib.metadata import distributions

if not list(distributions(name="batchlab")):
    %pip install --quiet {address}/archive/HEAD.zip"""
_STOP_IF_MISSING = """\
# This notebook needs Batch Lab. The page "Installing" on its site says how to get it.
from importlib.metadata import distributions

if not list(distributions(name="batchlab")):
    raise RuntimeError("Batch Lab is not installed. Run `python run.py` in its folder.")"""


@dataclass(frozen=True)
class Repository:
    name: str  # OWNER/NAME on GitHub.

    @property
    def address(self) -> str:
        return f"https://github.com/{self.name}"

    @property
    def site(self) -> str:
        owner, name = self.name.split("/")
        host = f"{owner.lower()}.github.io"
        return f"https://{host}" if name.lower() == host else f"https://{host}/{name}"

    @property
    def clone_commands(self) -> str:
        return f"git clone {self.address}\ncd {self.name.partition('/')[2]}\n"

    def colab(self, page: str) -> str:
        copy = f"{self.name}/blob/gh-pages/colab/{page}.ipynb"
        return f"https://colab.research.google.com/github/{copy}"


def repository_of(app: Sphinx) -> Repository | None:
    return Repository(app.config.repository) if app.config.repository else None


def download_name(page: str) -> str:
    """A lesson and its lab have one name in the course, and would collide in one folder."""
    return f"{'lesson' if cells.is_lesson(page) else 'lab'}_{posixpath.basename(page)}.ipynb"


def _cell_id(index: int) -> str:
    return f"cell-{index}"


def _target(page: str, file: str) -> tuple[str, str]:
    """Return the path that a relative link in `page` leads to, and the name of its page."""
    path = posixpath.normpath(posixpath.join(posixpath.dirname(page), file))
    return path, posixpath.splitext(path)[0] if file else page


def _on_the_site(app: Sphinx, repository: Repository, page: str, link: re.Match[str]) -> str:
    path, target = _target(page, link[1])
    if target not in app.env.found_docs:
        return f"{repository.address}/blob/HEAD/{path}"
    anchor = f"#{cells.site_anchor(link[2])}" if link[2] else ""
    return f"{repository.site}/{target}.html{anchor}"


def _on_colab(app: Sphinx, repository: Repository, page: str, link: re.Match[str]) -> str:
    _, target = _target(page, link[1])
    if target not in app.env.found_docs or not cells.is_notebook(target):
        return _on_the_site(app, repository, page, link)
    if not link[2]:
        return repository.colab(target)
    # Colab has no anchors for headings. It scrolls to the cell with a given id.
    headings = [cells.anchors(cell) for cell in cells.read(app, target).cells]
    index = next((i for i, anchors in enumerate(headings) if link[2] in anchors), None)
    if index is None:
        raise ValueError(f"{page} links to {link[1]}#{link[2]}, and there is no such heading")
    return f"{'' if target == page else repository.colab(target)}#scrollTo={_cell_id(index)}"


def _copy(
    app: Sphinx, page: str, install: str, address_of: Callable[[re.Match[str]], str] | None
) -> NotebookNode:
    """Put `install` first, and give each relative link an address, or leave only its text."""
    notebook = cells.read(app, page)
    notebook.nbformat_minor = 5  # The first format whose cells have ids.
    for index, cell in enumerate(notebook.cells):
        cell.id = cell.metadata["id"] = _cell_id(index)
        if cell.cell_type == "code":  # A stored widget has no kernel behind it.
            cell.outputs = [out for out in cell.outputs if cells.WIDGET not in out.get("data", {})]
        elif address_of:
            cell.source = cells.RELATIVE_LINK.sub(lambda to: f"]({address_of(to)})", cell.source)
        else:
            cell.source = re.sub(rf"\[([^][]*){cells.RELATIVE_LINK.pattern}", r"\1", cell.source)
    metadata = {"tags": ["colab-install"]}  # Grading leaves out the cell with this tag.
    notebook.cells.insert(0, nbformat.v4.new_code_cell(install, id="install", metadata=metadata))
    return notebook


def download(app: Sphinx, page: str) -> NotebookNode:
    if repository := repository_of(app):
        install = _INSTALL_IF_MISSING.format(address=repository.address)
        return _copy(app, page, install, partial(_on_the_site, app, repository, page))
    return _copy(app, page, _STOP_IF_MISSING, None)


def _colab_copy(app: Sphinx, repository: Repository, page: str) -> NotebookNode:
    install = _INSTALL_ON_COLAB.format(address=repository.address)
    notebook = _copy(app, page, install, partial(_on_colab, app, repository, page))
    for cell in notebook.cells:
        if cells.has_tag(cell, "hide-input"):  # Colab folds only a "form" that has a title.
            cell.metadata["cellView"] = "form"
            cell.source = f"# @title {cell.source.removeprefix('# ')}"
    return notebook


def _write_copies(app: Sphinx, error: Exception | None) -> None:
    if error:
        return
    for page in filter(cells.is_notebook, app.env.found_docs):
        nbformat.write(download(app, page), Path(app.outdir, page).with_name(download_name(page)))
        if repository := repository_of(app):
            (path := Path(app.outdir, "colab", f"{page}.ipynb")).parent.mkdir(
                parents=True, exist_ok=True
            )
            nbformat.write(_colab_copy(app, repository, page), path)


def _check_setting(_: Sphinx, config: Config) -> None:
    if config.repository and not re.fullmatch(r"[\w-]+/[\w.-]+", config.repository):
        raise ConfigError(f"repository must be OWNER/NAME on GitHub, not {config.repository!r}")


def setup(app: Sphinx) -> None:
    app.add_config_value("repository", "", "env")
    app.connect("config-inited", _check_setting)
    app.connect("build-finished", _write_copies)
