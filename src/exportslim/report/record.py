"""What a report holds, as plain data. The tables and the page are drawn from this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from exportslim.graph.journal import Note
from exportslim.report.export_facts import ExportFacts
from exportslim.report.lowering_facts import LoweringFacts
from exportslim.report.quantization_facts import QuantizationFacts
from exportslim.report.tally import Tally


@dataclass(frozen=True)
class Round:
    """One run of the optimizer on one method, with its tallies by module.

    Decomposition splits operators into several, so rounds on either side of it do not compare.
    """

    method: str
    dialect: str
    before: Mapping[str, Tally]
    after: Mapping[str, Tally]


@dataclass(frozen=True)
class Timing:
    """The median time of one call on this machine. ``speedup`` is over stock lowering, if that works."""

    seconds: float
    speedup: float | None
    threads: int


@dataclass(frozen=True, repr=False)
class Record:
    """The fields of a report, which are also those of its JSON."""

    target: str
    changes: list[Note]
    reasons: list[Note]
    rounds: list[Round]
    lowering: LoweringFacts | None = None
    quantization: QuantizationFacts | None = None
    timing: Timing | None = None
    export: ExportFacts | None = None


def totals_of(rounds: Sequence[Round]) -> tuple[Tally, Tally]:
    """Return the sums over all modules, before and after."""
    before = sum((tally for one in rounds for tally in one.before.values()), Tally())
    return before, sum((tally for one in rounds for tally in one.after.values()), Tally())
