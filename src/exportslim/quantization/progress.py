"""Telling the user what a long quantization is doing."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.text import Text

from exportslim.progress import track

T = TypeVar("T")

_log = logging.getLogger(__name__)


class Progress:
    """Each stage goes to the log, and each step in it to ``show``."""

    def __init__(self, show: Callable[[str], object]):
        self._show = show

    def say(self, doing: str) -> None:
        _log.info("%s", doing)
        self._show(doing)

    def track(self, doing: str, items: Iterable[T], count: int | None = None) -> Iterator[tuple[int, T]]:
        """Enumerate the items, and show how far that has come and the time that is left."""
        self.say(doing)
        return track(doing, items, self._show, count)


@contextlib.contextmanager
def open_progress(show: Callable[[str], object] | None) -> Iterator[Progress]:
    """By default there is a spinner on a terminal or in a notebook, and nothing in a pipe."""
    console = Console(stderr=True)
    if show or not (console.is_terminal or console.is_jupyter):
        yield Progress(show or (lambda _: None))
        return
    with console.status("Quantizing") as status:
        yield Progress(lambda doing: status.update(Text(doing)))
