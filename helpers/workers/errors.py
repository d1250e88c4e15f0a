"""The errors that a launch raises in the cell."""


class WorkerError(RuntimeError):
    """A rank raised or died.

    `rank` is the one that failed first, or None if no rank did. `reason` is its exception in
    short, such as "ValueError: bad batch", or empty if it raised none.
    """

    def __init__(self, message: str, rank: int | None = None, reason: str = "") -> None:
        super().__init__(message)
        self.rank, self.reason = rank, reason


class CollectiveError(RuntimeError):
    """The ranks communicate in a way that would hang, abort or mix up data in plain PyTorch."""
