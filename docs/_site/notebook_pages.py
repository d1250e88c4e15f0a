"""A Sphinx extension: a notebook's page gets its buttons, and a lesson's its live explorer."""

import cells
import nbformat
from copies import Repository, download_name, repository_of
from explorers import explorer_html
from slides import slides_page
from sphinx.application import Sphinx


def buttons(page: str, repository: Repository | None) -> str:
    links = [f'<a href="{repository.colab(page)}">Open in Colab</a>'] if repository else []
    links.append(f'<a href="{download_name(page)}" download>Download</a>')
    if cells.is_lesson(page):
        links.append(f'<a href="{cells.root_from(page)}{slides_page(page)}.html">Slides</a>')
    return f'<p class="buttons">{" ".join(links)}</p>'


def _adapt(app: Sphinx, page: str, source: list[str]) -> None:
    if not cells.is_notebook(page):
        return
    notebook = nbformat.reads(source[0], 4)
    title, _, rest = notebook.cells[0].source.partition("\n")
    notebook.cells[0].source = f"{title}\n\n{buttons(page, repository_of(app))}\n\n{rest}"
    if cells.is_lesson(page):
        live = nbformat.v4.new_output("display_data", {"text/html": explorer_html(app, page, page)})
        notebook.cells[cells.explorer_index(notebook)].outputs = [live]
        imports = next(cell for cell in notebook.cells if cell.cell_type == "code")
        imports.metadata |= {
            "tags": ["hide-input"],
            "mystnb": {"code_prompt_show": "Show the imports"},
        }
    for cell in notebook.cells:
        cell.source = cells.for_readers(cell.source)
        if kinds := cells.tags(cell) & {"predict", "point", "try-it"}:  # pages.css styles these.
            cell.source = f'<div class="{kinds.pop()}">\n\n{cell.source}\n\n</div>'
        for output in cell.get("outputs", []):
            if "text/html" in (data := output.get("data", {})):
                data.pop("image/png", None)  # The HTML has the same picture, with its alt text.
    source[0] = nbformat.writes(notebook)


def setup(app: Sphinx) -> None:
    app.connect("source-read", _adapt)
