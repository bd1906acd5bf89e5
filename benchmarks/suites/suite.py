"""What the suites have in common."""

import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exportslim.benchmarking.timing import Spread
from exportslim.report.table import Table

FAILS = "fails"
_FAILURES = "failures"

# A number is a ratio, and a Spread is one that was measured in several rounds.
Cell = str | float | Spread
# A case's cells, by the title of the table and then by the heading of the column.
Cells = dict[str, dict[str, Cell]]


@dataclass(frozen=True)
class Settings:
    """The command's options. ``without`` names baselines to leave out, and ``cpus`` emulated processors."""

    threads: Sequence[int]
    rounds: int
    cache: Path | None = None
    without: Collection[str] = ()
    cpus: Sequence[str] = ()
    max_constant_growth: int | None = None


@dataclass(frozen=True)
class Suite:
    title: str
    cases: Mapping[str, Any]
    measure: Callable[[Any, Settings], Cells]

    def tables(self, results: Mapping[str, Cells]) -> list[Table]:
        """Return a table for each title. One with ratios gets a last row of geometric means."""
        tables = []
        for title in dict.fromkeys(title for cells in results.values() for title in cells):
            cases = {name: cells[title] for name, cells in results.items() if title in cells}
            headings = list(next(iter(cases.values())))
            rows = [[name, *map(_text, cells.values())] for name, cells in cases.items()]
            means = [_mean([cells[heading] for cells in cases.values()]) for heading in headings]
            if len(rows) > 1 and any(means):
                rows.append(["**geometric mean**", *means])
            figures = [] if title == _FAILURES else headings
            tables.append(Table(f"{self.title}: {title}", ["Case", *headings], rows, figures))
        return tables


def failures(reasons: Mapping[str, str]) -> Cells:
    why = "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
    return {_FAILURES: {"Why": why}} if reasons else {}


def on_threads(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"


def _text(cell: Cell) -> str:
    if isinstance(cell, Spread):
        return cell.show("{:.2f}".format)
    return cell if isinstance(cell, str) else f"{cell:.2f}"


def _mean(column: Sequence[Cell]) -> str:
    ratios = [cell for cell in column if not isinstance(cell, str)]
    medians = [ratio.median if isinstance(ratio, Spread) else ratio for ratio in ratios]
    if not medians:
        return ""
    partial = "" if len(medians) == len(column) else f" ({len(medians)} of {len(column)})"
    return f"{statistics.geometric_mean(medians):.2f}{partial}"
