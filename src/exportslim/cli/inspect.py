"""``exportslim inspect``: where a model's work is, and what the optimizer can do about it."""

from argparse import Namespace

from exportslim.backends.registry import get_target
from exportslim.cli import steps
from exportslim.cli.screen import Screen
from exportslim.errors import ExportslimError, PassError
from exportslim.report import Report, sections
from exportslim.report.outcome import outcome


def run(options: Namespace, screen: Screen) -> None:
    report, caveat = _report(options, screen)
    steps.save_report(report, options, screen)
    details = [table.top(options.top) for table in sections.details(report)]
    screen.show(outcome(report), *details)
    if not report.changes:
        screen.say("The optimizer would change nothing.")
    if caveat:
        screen.say(f"What falls outside the delegate is not shown. {caveat}")


def _report(options: Namespace, screen: Screen) -> tuple[Report, str]:
    """Return the report of lowering, or else that of optimizing alone and why lowering was refused."""
    target = get_target(options.target or "xnnpack")
    program = steps.load(options, screen).program
    caveat = ""
    if target.name != "generic":
        try:
            return steps.lowered(program, target, options, screen).report, ""
        except PassError:
            raise
        except ExportslimError as refusal:
            caveat = str(refusal)
    return steps.optimized(program, target, options, screen).report, caveat
