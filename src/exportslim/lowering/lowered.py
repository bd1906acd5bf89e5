"""The result of lowering."""

import os
from dataclasses import dataclass, field

from exportslim.files import atomic_write
from exportslim.report import Report
from exportslim.report.lowering_facts import LoweringFacts
from exportslim.targets import Target


@dataclass(frozen=True)
class Lowered:
    """A ``.pte`` for the stock runtime, and how it was made."""

    buffer: bytes = field(repr=False)
    report: Report = field(repr=False)
    facts: LoweringFacts = field(repr=False)
    target: Target
    disabled: frozenset[str]

    def save(self, path: str | os.PathLike[str]) -> None:
        with atomic_write(path) as file:
            file.write(self.buffer)
