"""Finding the blocks of Python in the lessons' text and in the docs, so that tests can run them.

A test takes a block with `recipe(page, words)`, where both are literal strings: the start of the
file's name, and words that only that block has. test_recipes.py runs every block that no test
takes. A block that cannot run has the line `<!-- not run: THE REASON -->` just above it.
"""

import ast
import functools
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

from helpers.labbook.notebook_files import parse_notebook
from tests.material import ELECTIVES, LESSONS, ROOT

PAGES = [*LESSONS, *ELECTIVES, *sorted(ROOT.glob("docs/*.md")), ROOT / "README.md"]
_BLOCK = re.compile(r"(?ms)(?:<!-- not run: ([^\n]+) -->\s*)?^ *```python\n(.*?)^ *```")


@dataclass(frozen=True)
class Block:
    page: Path
    code: str
    why_not_run: str


def text_of(page):
    if page.suffix == ".md":
        return page.read_text("utf-8")
    return "\n".join(parse_notebook(page.read_bytes()).sources("markdown"))


BLOCKS = [
    Block(page, textwrap.dedent(code), reason)
    for page in PAGES
    for reason, code in _BLOCK.findall(text_of(page))
]


def _find(page, words):
    found = [b for b in BLOCKS if b.page.name.startswith(page) and words in b.code]
    assert len(found) == 1, f"{len(found)} blocks of {page} have {words!r}"
    return found[0]


def recipe(page, words, dots="..."):
    """Return a block's code, with the lines of `dots` in place of a line that starts with `...`."""
    code = _find(page, words).code
    return re.sub(r"(?m)^( *)\.\.\..*$", lambda line: textwrap.indent(dots, line[1]), code)


@functools.cache
def taken_by_tests():
    """Return the blocks that some test asks for by name."""
    sources = (path.read_text("utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    return {
        _find(*map(ast.literal_eval, node.args[:2]))
        for source in sources
        if "tests.lessons.recipes" in source
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "recipe"
    }
