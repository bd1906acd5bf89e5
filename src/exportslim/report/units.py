"""Numbers as people read them."""

from collections.abc import Sequence


def count(number: float) -> str:
    return f"{round(number):,}"


def counted(number: int, noun: str) -> str:
    return f"{count(number)} {noun}{'s' * (number != 1)}"


def size(number: float) -> str:
    return _scaled(number, ("B", "kB", "MB", "GB", "TB"))


def arithmetic(number: float) -> str:
    return _scaled(number, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"))


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, ("µs", "ms", "s"))


def change(before: float, after: float) -> str:
    if before == after:
        return "same"
    return f"{after / before - 1:+.1%}" if before else "new"


def _scaled(number: float, units: Sequence[str]) -> str:
    """Return three digits, in the largest unit that leaves one before the point."""
    power = next((p for p in range(len(units)) if number < 999.5 * 1000**p), len(units) - 1)
    value = number / 1000**power
    return f"{value:.3g} {units[power]}" if value < 999.5 else f"{value:,.0f} {units[power]}"
