"""Words for titles and alt text that stay correct when the numbers change."""

from collections.abc import Sequence

from helpers.findings.codes import counted

plural = counted  # The lessons' name for it: "1 rank" or "3 ranks".


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def listing(values: Sequence[object], most: int = 8) -> str:
    """List the values. Of more than `most`, give the first few and the last."""
    words = [number(value) if isinstance(value, float) else str(value) for value in values]
    if len(words) > most:
        words = [*words[: most - 2], "...", words[-1]]
    return ", ".join(words) or "nothing"
