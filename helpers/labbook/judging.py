"""Running an answer on one case, and saying what is wrong with the result."""

import io
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from functools import partial
from typing import Any, TypeVar
from unittest.mock import patch

import torch

from helpers.labbook import blame
from helpers.labbook.blame import CheckFault, NotAttempted
from helpers.labbook.comparing import mismatch, show
from helpers.labbook.exercises import Answer, Exercise
from helpers.labbook.verdicts import ERROR, FAILED, NOT_ATTEMPTED, PASSED, Result
from helpers.usercode import source
from helpers.usercode.generators import random_state_kept
from helpers.workers.errors import CollectiveError, WorkerError
from helpers.workers.launcher import launch

RANK_SECONDS = 60
Value = TypeVar("Value")


class Wrong(Exception):
    """The feedback for a wrong answer. `draw` makes its figure, if that will be shown."""

    def __init__(self, feedback: str, draw: Callable[[], object] | None = None) -> None:
        super().__init__(feedback)
        self.draw = draw

    def figure(self) -> object:
        try:
            return self.draw and self.draw()
        except (ValueError, TypeError, IndexError, RuntimeError, OverflowError):
            return None  # The answer is too odd to draw. The text still says what it was.


def judge(entry: Exercise, answer: Answer, *, draw: bool = True) -> Result:
    """Run an exercise's check on an answer, with a fixed seed.

    The answer fails if the check raises `Wrong`, or if the learner's own code raises. Any other
    exception is the check's fault, and gives "error".
    """
    try:
        with random_state_kept(), torch.enable_grad(), _float32_by_default():
            torch.default_generator.manual_seed(0)
            entry.trial(blame.marked(answer))
    except NotAttempted:
        return Result(entry.id, NOT_ATTEMPTED)
    except Wrong as wrong:
        return Result(entry.id, FAILED, str(wrong), wrong.figure() if draw else None)
    except Exception as error:
        if blame.is_stub(error):
            return Result(entry.id, NOT_ATTEMPTED)
        if blame.is_learners_fault(error):
            feedback = f"It raised {blame.describe(error)}\n{source.name_origin(error)}"
            return Result(entry.id, FAILED, feedback.strip())
        cause = str(error) if isinstance(error, CheckFault) else blame.describe(error)
        feedback = (
            "The check itself could not finish, so your answer has not been judged.\n"
            f"{textwrap.indent(cause, '  ')}\n"
            "Run the check again. If this comes back, please report it as a bug in Batch Lab."
        )
        return Result(entry.id, ERROR, feedback)
    return Result(entry.id, PASSED)


@contextmanager
def _float32_by_default() -> Iterator[None]:
    """Make float32 the default dtype in this block."""
    # A notebook may have switched to float64, which autocast leaves alone and ranks do not use.
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def calls_to(
    owner: object, name: str, keep: Callable[[tuple[Any, ...]], int] = len
) -> Iterator[list[int]]:
    """List `keep(arguments)` for each call of `owner.name` in this block.

    The arguments themselves are not kept, since an answer's bug may be that it lets one be freed.
    """
    stock, calls = getattr(owner, name), []

    def note(*args: object, **kwargs: object) -> object:
        calls.append(keep(args))
        return stock(*args, **kwargs)

    with patch.object(owner, name, note):
        yield calls


class Case:
    """One input that an answer is tried on. `text` tells the learner what it was.

    A `hidden` case comes after the ones that explain. Its feedback has no values and no figure, and
    what the answer prints is dropped, so that a table of known results cannot pass. Its `text` says
    only what kind of input it is.
    """

    def __init__(self, text: str, *, hidden: bool = False) -> None:
        self.text, self.hidden = text, hidden

    def wrong(self, *lines: str, draw: Callable[[], object] | None = None) -> Wrong:
        """Return the feedback for this case, for the caller to raise."""
        body = textwrap.indent("\n".join(filter(None, lines)), "  ")
        if self.hidden:
            return Wrong(f"With {self.text} (a further case, whose values are not shown):\n{body}")
        return Wrong(f"With {self.text}:\n{body}", draw)

    def require(self, condition: object, feedback: str) -> None:
        if not condition:
            raise self.wrong(feedback)

    def run(self, answer: Answer, *args: object) -> Any:
        """Call the answer, or something that it returned. Any exception is the learner's."""
        try:
            with self._hidden_output():
                return answer(*args)
        except (Exception, SystemExit) as error:
            if blame.is_stub(error):
                raise NotAttempted from None
            what = self._without_values(blame.describe(error))
            raise self.wrong(f"it raised {what}", source.name_origin(error)) from None

    @contextmanager
    def forbid(self, owner: object, name: str, feedback: str) -> Iterator[None]:
        """Reject an answer that calls `owner.name` in this block. The lab's text must say so."""
        with calls_to(owner, name) as calls:
            yield
        self.require(not calls, feedback)

    def launch(self, work: Callable[[], Value], world_size: int) -> list[Value]:
        """Run `work`, which calls the answer, on real ranks.

        To reject a result there, `work` raises `Wrong`, or uses this case's other methods.
        """
        try:
            with self._hidden_output():
                return self._launch(work, world_size)
        except CollectiveError as error:
            raise self.wrong(str(error)) from None
        except TimeoutError as error:
            require_working_ranks(world_size)
            raise self.wrong(str(error)) from None
        except WorkerError as error:
            raise self._explain(error, world_size) from None

    def _launch(self, work: Callable[[], Value], world_size: int) -> list[Value]:
        start = partial(
            launch, _run_and_assign_blame, work, world_size=world_size, timeout=RANK_SECONDS
        )
        try:
            return start()
        except TypeError as error:  # The answer uses something that cannot be sent to a rank.
            raise self.wrong(str(error)) from None
        except WorkerError as error:
            if error.reason:
                raise
        # A process died. If the machine killed it, and not the answer, a second try will work.
        return start()

    def _explain(self, error: WorkerError, world_size: int) -> Exception:
        """Turn a rank's failure into feedback for the learner, or into a fault of the check."""
        kind, _, message = error.reason.partition(": ")
        kind = kind.rpartition(".")[2]
        if error.rank is None:
            return CheckFault(str(error))
        if kind == CheckFault.__name__:
            return CheckFault(f"rank {error.rank}: {message}")
        if kind == NotAttempted.__name__:
            return NotAttempted()
        if kind == Wrong.__name__:
            # Feedback from `require`, `run` or `expect` already names its case.
            return Wrong(message) if message.startswith("With ") else self.wrong(message)
        if not error.reason:
            require_working_ranks(world_size)
            return self.wrong(str(error))
        return self.wrong(str(error).partition("\n")[0], self._without_values(error.reason))

    def _without_values(self, message: str) -> str:
        """In a hidden case, replace the numbers in a message by dots."""
        # An exception's message may give a hidden case away, as `KeyError: 174` does.
        return re.sub(r"\b\d[\d.]*", "...", message) if self.hidden else message

    def _hidden_output(self) -> AbstractContextManager[object]:
        """In a hidden case, drop what the answer prints."""
        return redirect_stdout(io.StringIO()) if self.hidden else nullcontext()

    def expect(
        self,
        actual: object,
        expected: object,
        what: str = "",
        *,
        known: Mapping[str, object] | None = None,
        tolerance: float = 1e-5,
        draw: Callable[[Any], object] | None = None,
    ) -> None:
        """Raise `Wrong` unless `actual` agrees with `expected`.

        `known` maps a misconception to the value that it would give.

        The default tolerance admits float32, whose rounding is 1e-7, over a hundred operations.
        """
        try:
            problem = mismatch(actual, expected, tolerance)
            if problem is None:
                return
            got = show(actual)
        except (TypeError, RuntimeError, OverflowError):
            mismatch(expected, expected, tolerance)  # If this raises too, the fault is ours.
            raise self.wrong(f"Its result, a {type(actual).__name__}, cannot be read.") from None
        matching = (
            text for text, v in (known or {}).items() if mismatch(actual, v, tolerance) is None
        )
        advice = next(matching, "")
        if self.hidden:
            raise self.wrong(f"{what or 'the result'}: not as expected.", advice)
        lines = f"expected {show(expected)}", f"got      {got}", problem, advice
        drawing = partial(draw, actual) if draw and not problem else None
        raise self.wrong(what and f"{what}:", *lines, draw=drawing)


def _run_and_assign_blame(work: Callable[[], Value]) -> Value:
    """Run `work` in a rank, and raise `CheckFault` for an exception that is not the learner's.

    Only in the rank does the traceback show whose fault an exception is.
    """
    try:
        return work()
    except (Wrong, NotAttempted, CheckFault):
        raise
    except Exception as error:
        if blame.is_stub(error):
            raise NotAttempted from None
        if blame.is_learners_fault(error):
            raise
        raise CheckFault(blame.describe(error)) from error


def require_working_ranks(world_size: int) -> None:
    """Before blaming an answer for a dead or stuck rank, see that ranks work without it."""
    try:
        launch(torch.distributed.barrier, world_size=world_size, timeout=RANK_SECONDS)
    except (WorkerError, TimeoutError) as error:
        raise CheckFault(f"Ranks do not work on this machine at the moment: {error}") from None
