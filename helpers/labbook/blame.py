"""Whose fault an exception is: the learner's, or the check's."""

import functools
import traceback

from helpers.labbook.exercises import Answer
from helpers.usercode import ownership


class CheckFault(Exception):
    """The check could not do its work. That says nothing about the answer."""


class NotAttempted(Exception):
    """The answer still has the `raise NotImplementedError` that it came with."""


def marked(answer: Answer) -> Answer:
    """Wrap an answer, so that a traceback shows that it was called.

    The learner's own frames are not enough: a function with the wrong arguments never starts.
    """

    @functools.wraps(answer, updated=())
    def call_the_answer(*args: object, **kwargs: object) -> object:
        return answer(*args, **kwargs)

    return call_the_answer


def is_learners_fault(error: BaseException) -> bool:
    """Say whether `error` came out of the answer, or out of other code that the learner wrote."""
    frames = traceback.extract_tb(error.__traceback__)
    names = [frame.name for frame in frames]
    return "call_the_answer" in names or any(ownership.is_users(f.filename) for f in frames)


def is_stub(error: BaseException) -> bool:
    """Tell the starter code's `NotImplementedError` from PyTorch's, which is about a dtype."""
    if not isinstance(error, NotImplementedError):
        return False
    innermost = traceback.extract_tb(error.__traceback__)[-1]
    return not error.args or ownership.is_users(innermost.filename)


def describe(error: BaseException) -> str:
    """Return the exception's type and its last line, which is where DataParallel puts the cause."""
    # Python has private subclasses, such as `_IncompleteInputError` for a `SyntaxError`.
    name = next(kind.__name__ for kind in type(error).__mro__ if kind.__name__[0] != "_")
    last = str(error).strip().rpartition("\n")[2].removeprefix(f"{name}: ")
    return f"{name}: {last}" if last else name
