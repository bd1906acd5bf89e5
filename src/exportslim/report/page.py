"""The report as HTML that needs no script and no other file."""

import jinja2

from exportslim.report import outcome, quantization, sections
from exportslim.report.record import Record

_ROWS_UNFOLDED = 8


def render(report: Record, *, whole_page: bool) -> str:
    """Return the HTML. A notebook takes the part without a head, whose styles stay inside it."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("exportslim.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        whole_page=whole_page,
        report=report,
        outcome=outcome.outcome(report),
        tables=[table for table in sections.details(report) if table.rows],
        plot=report.quantization and quantization.plot(report.quantization),
        unfolded=_ROWS_UNFOLDED,
    )
