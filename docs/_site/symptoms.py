"""A Sphinx extension: each row of the symptoms page gets an anchor, and is a search result."""

import json
from collections.abc import Iterator
from pathlib import Path

from docutils import nodes
from sphinx.application import Sphinx

SYMPTOMS = "docs/symptoms"
ERRORS_SECTION = "an-error-message"


def _body_rows(node: nodes.Element) -> list[nodes.row]:
    return [row for row in node.findall(nodes.row) if isinstance(row.parent, nodes.tbody)]


def _anchor_symptoms(app: Sphinx, doctree: nodes.document) -> None:
    if app.env.docname == SYMPTOMS:
        for row in _body_rows(doctree):
            row["ids"].append(nodes.make_id(row[0].astext()))


def _search_rows(doctree: nodes.document) -> Iterator[dict[str, object]]:
    """Under "An error message", each piece of code in a row's first cell is a message."""
    page = next(doctree.findall(nodes.section))
    for section in (child for child in page.children if isinstance(child, nodes.section)):
        for row in _body_rows(section):
            symptom, cause, fix = list(row.findall(nodes.entry))[:3]
            codes = symptom.findall(nodes.literal) if ERRORS_SECTION in section["ids"] else []
            yield {
                "messages": [code.astext() for code in codes],
                "title": symptom.astext(),
                "section": section[0].astext(),
                "anchor": f"#{row['ids'][0]}",
                "summary": f"{cause.astext()} {fix.astext()}",
            }


def _write_search_rows(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        script = (
            f"const SYMPTOMS = {json.dumps(list(_search_rows(app.env.get_doctree(SYMPTOMS))))};"
        )
        Path(app.outdir, "_static", "symptoms.js").write_text(script, "utf-8")


def _add_search_scripts(app: Sphinx, page: str, *_: object) -> None:
    if page == "search":
        app.add_js_file("symptoms.js")
        app.add_js_file("search.js")


def setup(app: Sphinx) -> None:
    app.connect("doctree-read", _anchor_symptoms)
    app.connect("html-page-context", _add_search_scripts)
    app.connect("build-finished", _write_search_rows)
