"""The steps that several commands share, each with its line of progress."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch.export import ExportedProgram

from exportslim.backends.target import Target
from exportslim.cli import archive
from exportslim.cli.inputs import load_calls
from exportslim.cli.screen import Screen
from exportslim.errors import InputError
from exportslim.lowering import Lowered, lower
from exportslim.pipeline import Result, optimize
from exportslim.quantization import Quantized, quantize
from exportslim.report import Report
from exportslim.verification import verify
from exportslim.verification.needs import check_file_will_fit


def load(options: Namespace, screen: Screen) -> archive.Archive:
    with screen.step(f"Reading {options.model}"):
        return archive.load(options.model, options.imports)


def calls(program: ExportedProgram, options: Namespace, screen: Screen) -> list[Any] | None:
    if options.inputs is None:
        return None
    with screen.step(f"Reading {options.inputs}"):
        return load_calls(options.inputs, program)


def quantized(
    program: ExportedProgram, target: Target, calls: list[Any] | None, options: Namespace, screen: Screen
) -> Quantized[ExportedProgram]:
    given = {name: value for name in ("max_error", "prefer") if (value := getattr(options, name)) is not None}
    with screen.step(f"Quantizing for {target.name}") as show:
        return quantize(
            program,
            target,
            inputs=calls,
            scheme=options.quantize,
            disable=options.disable,
            progress=show,
            **given,
        )


def pass_options(options: Namespace) -> dict[str, Any]:
    """Return the keywords that ``optimize`` and ``lower`` have in common."""
    return {name: getattr(options, name) for name in ("disable", "max_constant_growth", "dump_dir")}


def optimized(program: ExportedProgram, target: Target, options: Namespace, screen: Screen) -> Result:
    with screen.step(f"Optimizing for {target.name}"):
        return optimize(program, target, **pass_options(options))


def lowered(program: ExportedProgram, target: Target, options: Namespace, screen: Screen) -> Lowered:
    with lowering(target, screen):
        return lower(program, target, kernels=options.kernels, **pass_options(options))


def lowering(target: Target, screen: Screen) -> AbstractContextManager[Any]:
    return screen.step(f"Optimizing and lowering for {target.name}")


def check_can_verify(program: ExportedProgram, target: Target, options: Namespace) -> None:
    if options.verify:
        with _naming_no_verify(options):
            check_file_will_fit([program], target)


@contextmanager
def _naming_no_verify(options: Namespace) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot verify {options.model}. {error} Or pass --no-verify.") from error


def verdict(
    program: ExportedProgram,
    result: Result | Lowered,
    calls: list[Any] | None,
    options: Namespace,
    screen: Screen,
) -> str:
    """Return what ``verify`` found, in sentences. It raises if the result differs from the program."""
    if not options.verify:
        return "Not verified."
    original = "the quantized program" if getattr(options, "quantize", None) else "the original program"
    with screen.step("Verifying"), _naming_no_verify(options):
        return verify(program, result, calls, tolerance=options.tolerance).describe(original)


def save_report(report: Report, options: Namespace, screen: Screen) -> None:
    if options.report is not None:
        with screen.step(f"Writing {options.report}"):
            report.save(options.report)
