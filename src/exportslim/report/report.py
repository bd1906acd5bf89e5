"""The report itself: made for each run of the optimizer, joined over rounds and methods."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from torch.fx import GraphModule

from exportslim.backends.target import Target
from exportslim.errors import InputError
from exportslim.files import atomic_write
from exportslim.graph.dialect import Dialect, dialect_of
from exportslim.graph.journal import Note
from exportslim.report.lowering_facts import LoweringFacts
from exportslim.report.record import Record, Round
from exportslim.report.tally import tally_by_module

# Raised when a field of the JSON goes or changes its meaning, and not when one is added.
_JSON_VERSION = 1
_ROWS_AS_TEXT = 10


@dataclass(frozen=True, repr=False)
class Report(Record):
    """What changed, by which pass, and why the rest stayed.

    The code that draws it loads on first use, since ``optimize`` needs torch alone.
    """

    def to_json(self) -> str:
        return json.dumps({"version": _JSON_VERSION, **asdict(self)}, indent=1) + "\n"

    def to_html(self) -> str:
        from exportslim.report import page

        return page.render(self, whole_page=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JSON or HTML, by the name's suffix."""
        render = {".json": self.to_json, ".html": self.to_html}.get(Path(path).suffix.lower())
        if render is None:
            raise InputError(f"Cannot write a report to {path}. Use a name that ends in .json or .html.")
        with atomic_write(path) as file:
            file.write(render().encode(errors="backslashreplace"))

    def __str__(self) -> str:
        from exportslim.report import outcome, sections, terminal

        details = [table.top(_ROWS_AS_TEXT) for table in sections.details(self)]
        return terminal.plain_text([outcome.outcome(self), *details])

    def _repr_html_(self) -> str:
        from exportslim.report import page

        return page.render(self, whole_page=False)

    def __repr__(self) -> str:
        return f"<Report for {self.target}: {len(self.changes)} changes, {len(self.reasons)} reasons>"


def make_report(
    target: Target, before: GraphModule, after: GraphModule, changes: list[Note], reasons: list[Note]
) -> Report:
    dialect = Dialect.EDGE if dialect_of(before, None) is Dialect.EDGE else Dialect.ATEN
    tallied = Round("forward", dialect.value, tally_by_module(before), tally_by_module(after))
    return Report(target.name, list(changes), list(reasons), [tallied])


def join_reports(methods: Mapping[str, Sequence[Report]], lowering: LoweringFacts | None = None) -> Report:
    """Return one report from those of each method's rounds, given in the order that they ran."""
    changes: list[Note] = []
    reasons: list[Note] = []
    rounds: list[Round] = []
    for method, reports in methods.items():
        prefix = f"{method}: " if len(methods) > 1 else ""
        changes += _prefixed(prefix, (note for report in reports for note in report.changes))
        reasons += _prefixed(prefix, _latest_reasons(reports))
        rounds += _chained([replace(one, method=method) for report in reports for one in report.rounds])
    target = next(report.target for reports in methods.values() for report in reports)
    return Report(target, changes, reasons, rounds, lowering)


def _latest_reasons(reports: Sequence[Report]) -> list[Note]:
    """Return each pass's reasons from the last round in which it gave any."""
    reasons: list[Note] = []
    for report in reports:
        renewed = {note.pass_name for note in report.reasons}
        reasons = [note for note in reasons if note.pass_name not in renewed] + report.reasons
    return reasons


def _chained(rounds: Sequence[Round]) -> list[Round]:
    """Return one round a dialect, from the first tally in it to the last."""
    by_dialect: dict[str, Round] = {}
    for one in rounds:
        by_dialect[one.dialect] = replace(by_dialect.get(one.dialect, one), after=one.after)
    return list(by_dialect.values())


def _prefixed(prefix: str, notes: Iterable[Note]) -> list[Note]:
    return [replace(note, node=prefix + note.node) for note in notes]
