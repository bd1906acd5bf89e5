"""A table of plain text, which the terminal, the page and the benchmarks each draw their own way."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Table:
    """``figures`` are the headings of the columns that hold numbers, and ``note`` says how to read them."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    figures: Sequence[str] = ()
    omitted: int = 0
    note: str = ""

    def top(self, count: int) -> "Table":
        return replace(self, rows=self.rows[:count], omitted=self.omitted + len(self.rows[count:]))

    def markdown(self) -> str:
        rule = ["---:" if heading in self.figures else "---" for heading in self.headings]
        lines = [
            " | ".join(cell.replace("|", r"\|") for cell in row) for row in [self.headings, rule, *self.rows]
        ]
        return f"### {self.title}\n\n" + "".join(f"| {line} |\n" for line in lines)
