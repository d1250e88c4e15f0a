"""The site, from the stored notebooks and these pages: `sphinx-build -W -c docs . site`."""

import os
import re
import sys
from pathlib import Path

from sphinx.application import Sphinx

sys.path.append(str(Path(__file__).with_name("_site")))
from cells import site_anchor  # noqa: E402

# OWNER/NAME on GitHub, for the links to the repository and to Colab. GitHub Actions sets this
# variable. Elsewhere, pass `-D repository=OWNER/NAME`. With neither, the site has no such links.
repository = os.environ.get("GITHUB_REPOSITORY", "")
_BRAND_USES = "primary", "content", "visited"

project = html_title = "Batch Lab"
html_show_copyright = html_copy_source = False
html_theme = "furo"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.githubpages"]
extensions += ["copies", "explorers", "front_page", "notebook_pages", "slides", "symptoms"]
html_theme_options = {
    "light_css_variables": {f"color-brand-{use}": "#332288" for use in _BRAND_USES},
    "dark_css_variables": {f"color-brand-{use}": "#b5aaff" for use in _BRAND_USES},
    "top_of_page_buttons": [],
}
html_logo = html_favicon = "_site/static/logo.svg"
html_css_files = ["pages.css", "tables.css"]
html_js_files = ["enlarge.js", "tables.js"]
html_static_path = ["_site/static"]
templates_path = ["_site/templates"]
root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "CHANGELOG.md", "docs/*", "labs/[0-9]*"]
include_patterns += ["notebooks/[0-9]*", "notebooks/electives/[0-9]*"]
exclude_patterns = [".*", "site", "build", "batchlab"]
myst_enable_extensions = ["attrs_block"]
myst_heading_anchors = 3
myst_update_mathjax = False
nb_execution_mode = "off"
nb_code_prompt_show, nb_code_prompt_hide = "Show the code", "Hide the code"
autodoc_member_order = "bysource"
default_role = "code"  # Docstrings mark code with single backticks.
autodoc_typehints = "none"  # The text names what each argument takes, in words.
autodoc_preserve_defaults = True
python_maximum_signature_line_length = 80


def _use_site_anchors(_: Sphinx, page: str, source: list[str]) -> None:
    """Links to a notebook's sections are written with JupyterLab's anchors."""
    links = r"(\.ipynb#|\]\(#)([^)\s]+)"
    source[0] = re.sub(links, lambda link: link[1] + site_anchor(link[2]), source[0])


def _skip_bare_fields(_: Sphinx, kind: str, name: str, member: object, *__: object) -> bool | None:
    """A named tuple's signature has its fields. Their own text is "Alias for field number 0"."""
    return True if str(member.__doc__).startswith("Alias for field number") else None


def _keep_scratch_files_in_site(app: Sphinx) -> None:
    """MyST-NB would make a folder `jupyter_execute` beside the site, and has no setting for it."""
    app.env.mystnb_config.output_folder = str(app.doctreedir / "notebooks_read")  # type: ignore[attr-defined]


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", _keep_scratch_files_in_site)
    app.connect("source-read", _use_site_anchors, priority=400)  # Before Colab's links are added.
    app.connect("autodoc-skip-member", _skip_bare_fields)
