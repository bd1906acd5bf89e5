"""What a report says, as tables with the largest things first."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import PureWindowsPath
from typing import Any

from exportslim.graph.journal import Note
from exportslim.report import export, quantization, units
from exportslim.report.lowering_facts import MissingKernel, SlowFallback, Undelegated
from exportslim.report.record import Record, Round, totals_of
from exportslim.report.table import Table
from exportslim.report.tally import Tally

_MEASURES = {
    "operators": ("Operators", units.count),
    "arithmetic": ("Arithmetic", units.arithmetic),
    "bytes_written": ("Bytes written", units.size),
    "bytes_moved": ("Bytes only moved", units.size),
}
_STAGES = {"ATen": "As exported", "Core ATen": "After decomposition", "edge": "In the edge dialect"}
_PLACE = ["Operator", "Module", "Source"]
_PATH = re.compile(r"^.*?(?=:\d+(:|$))")
_INDEX = re.compile(r"(?<![^.])\d+(?=\.)")


def totals(report: Record) -> Table:
    """Return the counts of all methods, for each dialect that the optimizer ran in."""
    rows = []
    for dialect in dict.fromkeys(one.dialect for one in report.rounds):
        sides = totals_of([one for one in report.rounds if one.dialect == dialect])
        for position, (field, (label, show)) in enumerate(_MEASURES.items()):
            before, after = (getattr(side, field) for side in sides)
            stage = "" if position else _STAGES[dialect]
            rows.append([stage, label, show(before), show(after), units.change(before, after)])
    figures = ["Before", "After", "Change"]
    note = (
        "These are counts, not times. A count can rise while the time falls, as when one slow operator "
        "becomes several that the delegate takes."
    )
    return Table(
        "Counts in each round of optimization", ["Round", "Measure", *figures], rows, figures, note=note
    )


def changes(report: Record) -> Table:
    return _ranked("What changed", ["Pass", "Change", "Operator", "Source"], map(_cells, report.changes))


def reasons(report: Record) -> Table:
    return _ranked(
        "What the optimizer left as it was, and why",
        ["Pass", "Reason", "Operator", "Source"],
        map(_cells, report.reasons),
    )


def undelegated(report: Record) -> Table:
    calls = report.lowering.undelegated if report.lowering else ()
    if not any(call.reason for call in calls):
        return _ranked("Outside the delegate", _PLACE, [(_place(call), call.bytes) for call in calls])
    rows = [((*_place(call), call.reason), call.bytes) for call in calls]
    return _ranked("Outside the delegate", [*_PLACE, "Reason"], rows)


def missing_kernels(report: Record) -> Table:
    calls = report.lowering.missing_kernels if report.lowering else ()
    rows = dict.fromkeys((*_place(call), f"{call.problem}. {call.remedy}.") for call in calls)
    return Table("Missing kernels", [*_PLACE, "What to do"], list(rows))


def slow_fallbacks(report: Record) -> Table:
    calls = report.lowering.slow_fallbacks if report.lowering else ()
    rows = [(f"{call.share:.0%}", *_place(call)) for call in calls]
    return Table("Likely to dominate the run time", ["Estimated share", *_PLACE], rows, ["Estimated share"])


def growth_offers(report: Record) -> Table:
    offers = report.lowering.growth_offers if report.lowering else ()
    rows = [
        [str(x.max_constant_growth), units.size(x.max_constant_growth), f"{x.saving:.0%}"] for x in offers
    ]
    headings = ["max_constant_growth", "Growth", "Time saved in convolutions"]
    note = "Faster convolutions have larger weights. The savings are estimates for the target's processors."
    return Table("What a larger file would buy", headings, rows, headings, note=note)


def kernels(report: Record) -> Table:
    """Return the operators that a selective build must have, in one cell."""
    names = report.lowering.kernels if report.lowering else ()
    return Table("Kernels that the file needs", ["Operators"], [[", ".join(names)]] if names else [])


def stages(report: Record) -> Table:
    seconds = report.lowering.stage_seconds if report.lowering else {}
    rows = [[name, units.duration(each)] for name, each in Counter(seconds).most_common()]
    return Table("Time to lower, by stage", ["Stage", "Time"], rows, ["Time"])


def modules(report: Record) -> Table:
    """Return the work of each module in the first round, where the model's operators are still whole."""
    rounds = [one for one in report.rounds if one.dialect == report.rounds[0].dialect]
    before, after = _by_module(rounds, lambda one: one.before), _by_module(rounds, lambda one: one.after)
    total = sum(before.values(), Tally())

    def share(name: str) -> float:
        tally = before[name]
        return tally.arithmetic / (total.arithmetic or 1) + tally.bytes_written / (total.bytes_written or 1)

    rows = [
        [name]
        + [units.arithmetic(side[name].arithmetic) for side in (before, after)]
        + [units.size(side[name].bytes_moved) for side in (before, after)]
        for name in sorted(before | after, key=share, reverse=True)
    ]
    figures = ["Arithmetic before", "Arithmetic after", "Moved before", "Moved after"]
    return Table("Work by module", ["Module", *figures], rows, figures)


def details(report: Record) -> list[Table]:
    in_order = (
        missing_kernels,
        slow_fallbacks,
        growth_offers,
        undelegated,
        reasons,
        changes,
        modules,
        totals,
        kernels,
        stages,
    )
    return [
        *export.tables(report.export),
        *quantization.tables(report.quantization),
        *(section(report) for section in in_order),
    ]


def _place(call: Undelegated | MissingKernel | SlowFallback) -> tuple[str, str, str]:
    return call.operator, _collapsed(call.module), _short(call.source)


def _by_module(rounds: list[Round], side: Callable[[Round], Mapping[str, Tally]]) -> dict[str, Tally]:
    tallies: dict[str, Tally] = defaultdict(Tally)
    for one in rounds:
        for module, tally in side(one).items():
            tallies[(f"{one.method}: " if len(rounds) > 1 else "") + _collapsed(module)] += tally
    return tallies


def _cells(note: Note) -> tuple[tuple[str, ...], int]:
    return (note.pass_name, note.text, note.operator, _short(note.source)), note.bytes


def _ranked(title: str, headings: list[str], rows: Iterable[tuple[tuple[str, ...], int]]) -> Table:
    """Return a table with equal rows merged, ranked by the bytes that their nodes write."""
    groups: dict[Any, list[int]] = defaultdict(list)
    for cells, size in rows:
        groups[cells].append(size)
    ranked = sorted(groups.items(), key=lambda group: -sum(group[1]))
    figures = ["Bytes written", "Calls"]
    merged = [[units.size(sum(sizes)), units.count(len(sizes)), *cells] for cells, sizes in ranked]
    return Table(title, [*figures, *headings], merged, figures)


def _collapsed(module: str) -> str:
    """Return ``layers.3.mlp`` as ``layers.*.mlp``, so that repeated blocks share a row."""
    return _INDEX.sub("*", module) or "(top level)"


def _short(source: str) -> str:
    """Return a source line without its folders, whichever system's they are."""
    return _PATH.sub(lambda path: PureWindowsPath(path[0]).name, source, count=1)
