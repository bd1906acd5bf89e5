"""What the command shows: results on standard output, progress and errors on standard error."""

import contextlib
import faulthandler
import os
import sys
import traceback
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

from rich.console import Console
from rich.text import Text

if TYPE_CHECKING:
    from exportslim.report.table import Table

_STANDARD_ERROR = 2
_WIDTH_IN_A_PIPE = 140


class Screen:
    def __init__(self, standard_error: IO[str], verbose: bool):
        self._results = Console(width=None if sys.stdout.isatty() else _WIDTH_IN_A_PIPE)
        self._remarks = Console(file=standard_error)
        self._verbose = verbose

    @contextlib.contextmanager
    def step(self, doing: str) -> Iterator[None]:
        """A spinner on a terminal, and a line in a log."""
        if self._remarks.is_terminal:
            with self._remarks.status(Text(doing)):
                yield
        else:
            self.remark(f"{doing}...")
            yield

    def say(self, text: str, style: str = "") -> None:
        from exportslim.report.terminal import literal

        self._results.print(literal(text, style), soft_wrap=True)

    def show(self, *tables: "Table") -> None:
        from exportslim.report.terminal import print_tables

        print_tables(self._results, tables)

    def remark(self, text: str) -> None:
        self._remarks.print(Text(text), soft_wrap=True)

    def error(self, error: Exception) -> None:
        if self._verbose:
            self.remark("".join(traceback.format_exception(error)))
        self._remarks.print(Text.assemble(("error: ", "bold red"), str(error)), soft_wrap=True)


@contextlib.contextmanager
def open_screen(verbose: bool) -> Iterator[Screen]:
    """torch and ExecuTorch log much, some from native code, so the descriptor itself is redirected."""
    sys.stderr.flush()
    with open(os.dup(_STANDARD_ERROR), "w", errors="backslashreplace") as real, open(os.devnull, "w") as sink:
        reports_crashes = not faulthandler.is_enabled()
        if reports_crashes:
            faulthandler.enable(real)
        if not verbose:
            os.dup2(sink.fileno(), _STANDARD_ERROR)
        try:
            yield Screen(real, verbose)
        finally:
            sys.stderr.flush()
            os.dup2(real.fileno(), _STANDARD_ERROR)
            if reports_crashes:
                faulthandler.disable()
