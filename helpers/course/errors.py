"""`expect_error`: making a mistake on purpose, in a cell that still runs to its end."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

_TRACEBACK = re.compile(r"^.*Traceback \(most recent call last\):\n(?:[ \t].*\n)*", re.MULTILINE)


@contextmanager
def expect_error(
    expected: type[BaseException] | tuple[type[BaseException], ...], match: str = ""
) -> Iterator[None]:
    """Show the error that the block raises, without the tracebacks that vary between machines.

    `match` is a regular expression that the message must contain. Any other error passes
    through, and no error at all is an `AssertionError`.
    """
    pattern = re.compile(match)
    try:
        yield
    except expected as error:
        if not pattern.search(str(error)):
            raise
        print(f"{type(error).__name__}: {_TRACEBACK.sub('', str(error))}".strip())
    else:
        kinds = expected if isinstance(expected, tuple) else (expected,)
        names = " or ".join(kind.__name__ for kind in kinds)
        raise AssertionError(f"expected {names}, but the block raised nothing")
