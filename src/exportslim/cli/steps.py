"""The steps that several commands share, each with its line of progress."""

import contextlib
from argparse import Namespace
from collections.abc import Iterator

from torch.export import ExportedProgram

from exportslim.cli import archive
from exportslim.cli.screen import Screen
from exportslim.errors import ExportslimError, InputError, summary_of
from exportslim.lowering import Lowered, lower
from exportslim.pipeline import Result, optimize
from exportslim.report import Report
from exportslim.targets import Target
from exportslim.verification import verify
from exportslim.verification.on_runtime import runs_here


def load(options: Namespace, screen: Screen) -> archive.Archive:
    with screen.step(f"Reading {options.model}"):
        return archive.load(options.model, options.imports)


def optimized(program: ExportedProgram, target: Target, options: Namespace, screen: Screen) -> Result:
    with screen.step(f"Optimizing for {target.name}"):
        return optimize(program, target, disable=options.disable)


def lowered(program: ExportedProgram, target: Target, options: Namespace, screen: Screen) -> Lowered:
    with lowering(target, options, screen):
        return lower(program, target, disable=options.disable)


@contextlib.contextmanager
def lowering(target: Target, options: Namespace, screen: Screen) -> Iterator[None]:
    with screen.step(f"Optimizing and lowering for {target.name}"):
        try:
            yield
        except ExportslimError:
            raise
        except Exception as error:
            raise ExportslimError(
                f"Lowering {options.model or 'the model'} for {target.name} failed: {summary_of(error)}. "
                "Pass --verbose for the traceback."
            ) from error


def verdict(program: ExportedProgram, result: Result | Lowered, options: Namespace, screen: Screen) -> str:
    """Raises if the result differs from the program."""
    if not options.verify:
        return "Not verified."
    caveat = ""
    if isinstance(result, Lowered) and not runs_here(result.target):
        caveat = (
            f"\nA .pte for {result.target.name} does not run here, so that is of the program before lowering."
        )
        result = optimized(program, result.target, options, screen)
    with screen.step("Verifying on the runtime" if isinstance(result, Lowered) else "Verifying"):
        try:
            return f"{verify(program, result, tolerance=options.tolerance)}{caveat}"
        except InputError as error:
            raise InputError(f"Cannot verify {options.model}. {error} Or pass --no-verify.") from error


def save_report(report: Report, options: Namespace, screen: Screen) -> None:
    if options.report is not None:
        report.save(options.report)
        screen.say(f"Wrote {options.report}")
