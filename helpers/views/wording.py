"""Words for titles and alt text that stay correct when the numbers change."""

from collections.abc import Sequence


def plural(count: int, noun: str) -> str:
    """Return "1 rank" or "3 ranks", "1 batch" or "2 batches"."""
    if count == 1:
        return f"1 {noun}"
    ending = "es" if noun.endswith(("ch", "s", "x")) else "s"
    return f"{count:,} {noun}{ending}"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def listing(values: Sequence[object], most: int = 8) -> str:
    """List the values. Of more than `most`, give the first few and the last."""
    words = [number(value) if isinstance(value, float) else str(value) for value in values]
    if len(words) > most:
        words = [*words[: most - 2], "...", words[-1]]
    return ", ".join(words) or "nothing"
