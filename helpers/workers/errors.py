"""The errors that a launch raises in the cell."""


class WorkerError(RuntimeError):
    """A rank raised or died. `rank` is the one that failed first, or None if no rank did."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class CollectiveError(RuntimeError):
    """The ranks communicate in a way that would hang, abort or mix up data in plain PyTorch."""
