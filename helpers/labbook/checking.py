"""`check` and `hint`, and this kernel's memory of what was checked."""

import difflib
import inspect
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from helpers.labbook.definitions import is_function, live_code, namespace_of, variables_used
from helpers.labbook.exercises import Answer, Exercise, catalogue
from helpers.labbook.judging import judge
from helpers.labbook.starters import REPLACED, is_starter, replaces_an_answer
from helpers.labbook.verdicts import ERROR, FAILED, NOT_ATTEMPTED, Result, running_cell


@dataclass(frozen=True)
class Attempt:
    """An answer that was checked. `name` is the variable that held it, if one did."""

    name: str | None
    answer: object
    used: dict[str, object]  # The notebook's variables that it reads, as they were then.
    result: Result


@dataclass
class Checker:
    """Runs and remembers this kernel's checks. A grader gives it a `judge` of its own."""

    judge: Callable[[Exercise, Answer], Result] = judge
    attempts: dict[str, Attempt] = field(default_factory=dict)  # The latest for each exercise.

    def attempt(self, entry: Exercise, name: str | None, answer: object) -> Result:
        """Judge an answer, and remember the result."""
        self.attempts.pop(entry.id, None)  # An interrupted check must not leave the old result.
        code = live_code(name or entry.id, answer)
        if callable(answer):
            result = self.judge(entry, answer)
        else:
            call = f'check("{entry.id}", {entry.id})'
            result = Result(
                entry.id, FAILED, f"Pass the function itself, without calling it: {call}."
            )
        if result.status == FAILED and is_starter(entry.id, code):
            advice = f"This is still the starter code. Here is what goes wrong.\n{result.feedback}"
            result = replace(result, status=NOT_ATTEMPTED, feedback=advice)
        if result.status == NOT_ATTEMPTED and replaces_an_answer(entry.id, _cells_run(answer)):
            result = replace(result, feedback=REPLACED)
        result = replace(result, code=code, time=time.time())
        self.attempts[entry.id] = Attempt(name, answer, variables_used(answer), result)
        return result

    def verdict(self, id: str, variables: Mapping[str, object]) -> Result:
        """Return the result for the answer as it stands in `variables`, a notebook's globals.

        The last check's result is used if the code is the same. Otherwise the check runs here: if
        it has never run, if it ended in "error", or if the function or something that it uses was
        edited. A name that now holds a result, as after `f = f(10, 4)`, is no edit.
        """
        entry, last = _exercise_named(id), self.attempts.get(id)
        if last is None:
            if not is_function(variables.get(id)):
                return Result(id, NOT_ATTEMPTED, f"The notebook does not define {id}.")
            return self.attempt(entry, id, variables[id])
        answer = variables.get(last.name or "")
        if not is_function(answer):
            answer = last.answer
        edited = answer is not last.answer or any(
            _was_edited(last.used.get(name), now) for name, now in variables_used(answer).items()
        )
        if edited or last.result.status == ERROR:
            return self.attempt(entry, last.name, answer)
        return last.result


def _cells_run(answer: object) -> list[str]:
    """Return the source of each cell that has run in the answer's notebook."""
    # IPython keeps the source of the cells that have run in the notebook's variable `In`.
    return namespace_of(answer).get("In", [])


def _was_edited(before: object, now: object) -> bool:
    """Say whether a variable has a new value. `f = f(10, 4)` does not count as an edit of `f`."""
    return now is not before and (is_function(now) or not is_function(before))


this_kernel = Checker()


def check(id: str, answer: object) -> Result:
    """Try `answer` on several cases. A wrong answer gives feedback, and never an exception."""
    entry = _exercise_named(id)
    variables = inspect.stack(context=0)[1].frame.f_globals
    # Note which variable holds the answer, so that `summary` can see if it is defined again.
    names = (id, getattr(answer, "__name__", id))
    name = next((name for name in names if variables.get(name) is answer), None)
    result = this_kernel.attempt(entry, name, answer)
    if (cell := running_cell()) is not None:  # Now, since this may not be the cell's last line.
        result._ipython_display_()
    return replace(result, shown_in=cell)


def hint(id: str, level: int = 1) -> None:
    """Print a hint. Each level gives more away."""
    hints = _exercise_named(id).hints
    if level not in range(1, len(hints) + 1):
        raise ValueError(f"{id} has hints of level 1 to {len(hints)}, not {level!r}")
    print(f"Hint {level} of {len(hints)}: {hints[int(level) - 1]}")
    if level < len(hints):
        print(f'For more, run hint("{id}", level={level + 1}).')


def _exercise_named(id: str) -> Exercise:
    if not isinstance(id, str):
        raise TypeError('the exercise\'s id comes first, in quotes: check("chunk_sizes", ...)')
    if id not in catalogue():
        near = difflib.get_close_matches(id, catalogue(), n=3, cutoff=0.4) or list(catalogue())
        raise ValueError(f"there is no exercise {id!r}. Did you mean: {', '.join(near)}?")
    return catalogue()[id]
