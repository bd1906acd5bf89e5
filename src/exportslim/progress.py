"""Telling whoever listens how far a long step has come, and how long it has left."""

import contextlib
import contextvars
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import TypeVar

T = TypeVar("T")
Listener = Callable[[str], object]

_SECONDS_TO_JUDGE = 2  # The pace of a shorter time says little.

_listener = contextvars.ContextVar[Listener]("listener", default=lambda _: None)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send the lines of the work in this block to a function."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def say(doing: str) -> None:
    _listener.get()(doing)


def track(
    doing: str, items: Iterable[T], show: Listener = say, count: int | None = None
) -> Iterator[tuple[int, T]]:
    """Enumerate items that take about equally long. ``count`` is their number, if they have no length."""
    count, begun = len(items) if isinstance(items, Sized) else count, time.monotonic()
    for index, item in enumerate(items):
        detail, seconds = f"{index + 1} of {count}" if count else str(index + 1), time.monotonic() - begun
        if count and index and seconds >= _SECONDS_TO_JUDGE:
            detail += f", about {_rounded(seconds / index * (count - index))} left"
        show(f"{doing} ({detail})")
        yield index, item


def _rounded(seconds: float) -> str:
    return f"{max(round(seconds), 1)} s" if seconds < 90 else f"{round(seconds / 60)} min"
