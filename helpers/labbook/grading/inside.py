"""The grader's side within a learner's kernel."""

import json
from typing import Any

from helpers.labbook import checking
from helpers.labbook.exercises import catalogue


def begin() -> None:
    checking.deferred = {}


def verdict(id: str, variables: dict[str, Any]) -> str:
    """Judge the last definition of the function that the learner checked, as JSON."""
    checked = (checking.deferred or {}).get(id)
    answer = variables.get(getattr(checked, "__name__", id), checked)
    if answer is None:
        return json.dumps(None)
    result = checking.judge(catalogue()[id], answer)
    return json.dumps([result.status, result.feedback])
