"""What the command shows: results on standard output, progress and errors on standard error."""

import contextlib
import faulthandler
import logging
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from exportslim.progress import listening

if TYPE_CHECKING:
    from exportslim.report.table import Table

_STANDARD_ERROR = 2
_WIDTH_IN_A_PIPE = 140
_SECONDS_BETWEEN_LINES = 10


class Screen:
    def __init__(self, standard_error: IO[str], verbose: bool):
        self._results = Console(width=None if sys.stdout.isatty() else _WIDTH_IN_A_PIPE)
        self._remarks = Console(file=standard_error)
        self._verbose = verbose

    @contextlib.contextmanager
    def step(self, doing: str) -> Iterator[Callable[[str], None]]:
        """Show a spinner on a terminal, or a line in a log. Yield a function that reports progress."""
        if self._remarks.is_terminal:
            with self._remarks.status(Text(doing)) as status:

                def at_once(detail: str) -> None:
                    status.update(Text(f"{doing}. {detail}"))

                with listening(at_once):
                    yield at_once
            return
        self.remark(f"{doing}...")
        last = time.monotonic()

        def now_and_then(detail: str) -> None:
            nonlocal last
            if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
                last = time.monotonic()
                self.remark(f"  {detail}")

        with listening(now_and_then):
            yield now_and_then

    def say(self, text: str, style: str = "") -> None:
        from exportslim.report.terminal import literal

        self._results.print(literal(text, style), soft_wrap=True)

    def show(self, *tables: "Table") -> None:
        from exportslim.report.terminal import print_tables

        print_tables(self._results, tables)

    def remark(self, text: str) -> None:
        self._remarks.print(Text(text), soft_wrap=True)

    def warning(self, message: object) -> None:
        self._remarks.print(Text.assemble(("warning: ", "bold yellow"), str(message)), soft_wrap=True)

    def error(self, message: str, error: Exception) -> None:
        if self._verbose:
            self.remark("".join(traceback.format_exception(error)))
        self._remarks.print(Text.assemble(("error: ", "bold red"), message), soft_wrap=True)


@contextlib.contextmanager
def open_screen(verbose: bool) -> Iterator[Screen]:
    """Hide the logs of torch and ExecuTorch. Some come from native code, so the descriptor is redirected."""
    sys.stderr.flush()
    with open(os.dup(_STANDARD_ERROR), "w", errors="backslashreplace") as real, open(os.devnull, "w") as sink:
        reports_crashes = not faulthandler.is_enabled()
        if reports_crashes:
            faulthandler.enable(real)
        if not verbose:
            os.dup2(sink.fileno(), _STANDARD_ERROR)
        try:
            screen = Screen(real, verbose)
            with _own_warnings_on(screen), _own_log_on(real) if verbose else contextlib.nullcontext():
                yield screen
        finally:
            sys.stderr.flush()
            os.dup2(real.fileno(), _STANDARD_ERROR)
            if reports_crashes:
                faulthandler.disable()


@contextlib.contextmanager
def _own_warnings_on(screen: Screen) -> Iterator[None]:
    """Show exportslim's warnings on the screen, and leave those of libraries with their logs."""
    with warnings.catch_warnings():
        show_other = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
            if category.__module__.startswith("exportslim."):
                screen.warning(message)
            else:
                show_other(message, category, *where, **more)

        warnings.showwarning = show
        yield


@contextlib.contextmanager
def _own_log_on(stream: IO[str]) -> Iterator[None]:
    logger, handler = logging.getLogger("exportslim"), logging.StreamHandler(stream)
    level, propagates = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False  # ExecuTorch gives the root logger a handler too
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagates
