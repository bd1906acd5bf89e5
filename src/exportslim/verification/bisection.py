"""Finding the pass that brings a fault in, by switching passes off."""

import bisect
from collections.abc import Callable, Sequence


def first_faulty_pass(passes: Sequence[str], fails_without: Callable[[Sequence[str]], bool]) -> str | None:
    """The last of the fewest leading passes that show a fault which all of them together show.

    None if the fault needs no pass at all.
    """
    count = bisect.bisect_left(range(len(passes)), True, key=lambda kept: fails_without(passes[kept:]))
    return passes[count - 1] if count else None
