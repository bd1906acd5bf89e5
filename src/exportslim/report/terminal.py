"""Tables for a terminal."""

import io
from collections.abc import Iterable

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from exportslim.report.table import Table

_PLAIN_WIDTH = 120


def print_tables(console: Console, tables: Iterable[Table]) -> None:
    for table in tables:
        if table.rows:
            console.print(literal(table.title, "bold"))
            if table.note:
                console.print(literal(table.note, "dim"))
            console.print(_drawn(table))
            if table.omitted:
                console.print(f"and {table.omitted} more", style="dim", highlight=False)
            console.print()


def plain_text(tables: Iterable[Table]) -> str:
    text = io.StringIO()
    print_tables(Console(file=text, width=_PLAIN_WIDTH, color_system=None, force_jupyter=False), tables)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).rstrip()


def literal(text: str, style: str = "") -> Text:
    """Return text with no markup and no escape sequence, since names come from the model."""
    return Text("".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text), style)


def _drawn(table: Table) -> rich.table.Table:
    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim")
    for heading in table.headings:
        if heading in table.figures:
            drawn.add_column(literal(heading), justify="right", no_wrap=True)
        else:
            drawn.add_column(literal(heading), overflow="fold")
    for row in table.rows:
        drawn.add_row(*map(literal, row))
    return drawn
