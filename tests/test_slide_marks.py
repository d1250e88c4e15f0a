"""A slide's marks are pieces of their cell's text, so an edit to the cell can break them."""

import nbformat

from tests.material import ELECTIVES, LESSONS


def test_every_slide_mark_is_in_its_cell():
    cells = [cell for path in LESSONS + ELECTIVES for cell in nbformat.read(path, 4).cells]
    marks = [(mark, cell.source) for cell in cells for mark in cell.metadata.get("slide", [])]
    assert marks and [(mark, source) for mark, source in marks if mark not in source] == []
