"""What the benchmarks share: a stopwatch, and a list of figures beside their targets."""

import time
from collections.abc import Callable


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


class Report:
    def __init__(self) -> None:
        self.exit_code = 0

    def target(self, what: str, value: float, at_most: float) -> None:
        met = value <= at_most
        self.exit_code |= not met
        print(f"{what:56} {value:8.3f}   at most {at_most:g}: {'met' if met else 'MISSED'}")
