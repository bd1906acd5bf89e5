"""``verify``: choose the calls, run both programs, compare, and blame a pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch.export import ExportedProgram

from exportslim import pipeline
from exportslim.errors import InputError, VerificationError
from exportslim.lowering import Lowered, lower
from exportslim.pipeline import Result
from exportslim.verification.bisection import first_faulty_pass
from exportslim.verification.calls import Call, example_call, given_calls, varied_calls
from exportslim.verification.comparison import compare, fail
from exportslim.verification.instance import Instance
from exportslim.verification.observation import CallFailed, observe
from exportslim.verification.on_runtime import observe_on_runtime, obstacle_to_running
from exportslim.verification.other_sizes import resized_calls
from exportslim.verification.reference import Reference

Candidate: TypeAlias = ExportedProgram | Result | Lowered


@dataclass(frozen=True)
class Verification:
    """What a successful ``verify`` covered.

    Attributes:
        calls: The inputs of each call, in words.
        largest_error: In any float, relative to the element plus its tensor's median magnitude.
        unreached: The branches and loop bodies of the original that no call ran.
        unchecked: All else that was left out, and why.
    """

    calls: tuple[str, ...]
    largest_error: float
    unreached: tuple[str, ...]
    unchecked: tuple[str, ...]

    def __str__(self) -> str:
        inputs = "; ".join(dict.fromkeys(self.calls))
        agreement = f"largest relative error {self.largest_error:.1e}" if self.largest_error else "exactly"
        lines = [f"Same results ({agreement}) in {len(self.calls)} calls, on {inputs}."]
        return "\n".join([*lines, *(f"Never reached: {body}" for body in self.unreached), *self.unchecked])


def verify(
    original: ExportedProgram | Mapping[str, ExportedProgram],
    optimized: Candidate,
    inputs: Any = None,
    *,
    tolerance: float | None = None,
    bisect: bool = True,
) -> Verification:
    """Run both programs, and raise ``VerificationError`` at the first thing that differs.

    Args:
        original: A program, or the dict of methods that was given to ``lower``.
        optimized: A program, or the result of ``optimize`` or ``lower``.
        inputs: One call or a list of successive calls; for several methods, a dict of those by method.
            By default the example inputs, and other sizes of their dynamic dimensions.
        tolerance: The largest relative error to accept. By default, what rounding does to the original.
        bisect: Whether to find the pass behind a fault in a result of ``optimize`` or ``lower``.
    """
    methods, inputs_of = _methods(original, optimized, inputs)
    if tolerance is not None and not tolerance >= 0:
        raise InputError(f"The tolerance is {tolerance}. Pass a relative error of 0 or more, such as 1e-4.")
    if isinstance(optimized, Lowered) and (obstacle := obstacle_to_running(optimized)):
        raise InputError(f"{obstacle} Verify the result of optimize for that target instead.")
    is_lowered = isinstance(optimized, Lowered)
    references = {
        name: Reference(program, _calls(program, inputs_of.get(name), is_lowered), tolerance)
        for name, program in methods.items()
    }
    try:
        return _check(references, optimized)
    except VerificationError as fault:
        if not bisect or isinstance(optimized, ExportedProgram):
            raise
        raise VerificationError(f"{fault} {_blame(references, optimized)}") from fault.__cause__


def _methods(original: Any, optimized: Any, inputs: Any) -> tuple[dict[str, ExportedProgram], dict[str, Any]]:
    if not isinstance(optimized, Candidate):
        raise InputError(
            f"Cannot verify a {type(optimized).__name__}. "
            "Pass an ExportedProgram, or what optimize or lower returned."
        )
    if isinstance(original, ExportedProgram):
        return {"forward": original}, {"forward": inputs}
    is_methods = isinstance(original, Mapping) and all(
        isinstance(p, ExportedProgram) for p in original.values()
    )
    if not (is_methods and original and isinstance(optimized, Lowered)):
        raise InputError(
            f"The original is a {type(original).__name__}. "
            "Pass the ExportedProgram, or the dict of them, that was given to optimize or lower."
        )
    if inputs is not None and not (isinstance(inputs, Mapping) and inputs.keys() <= original.keys()):
        raise InputError(f"For several methods, pass inputs as a dict with keys among {sorted(original)}.")
    return dict(original), dict(inputs or {})


def _calls(program: ExportedProgram, inputs: Any, is_lowered: bool) -> list[Call]:
    if inputs is not None:
        return given_calls(program, inputs)
    example = example_call(program)
    others = varied_calls(example) + resized_calls(program, example, unbounded_may_grow=not is_lowered)
    # Coming back to the example shows what the calls before it left behind.
    return [example, *others, example]


def _check(references: Mapping[str, Reference], candidate: Candidate) -> Verification:
    calls, unreached, unchecked, largest = [], [], [], 0.0
    for name, reference in references.items():
        prefix = f"{name}: " if len(references) > 1 else ""
        try:
            error, gaps = _check_method(name, reference, candidate)
        except VerificationError as fault:
            raise VerificationError(f"{prefix}{fault}") from fault.__cause__
        largest = max(largest, error)
        calls += [prefix + call.description for call in reference.calls]
        unreached += [prefix + body for body in reference.unreached]
        unchecked += [prefix + gap for gap in reference.refused + gaps]
    return Verification(tuple(calls), largest, tuple(unreached), tuple(unchecked))


def _check_method(name: str, reference: Reference, candidate: Candidate) -> tuple[float, list[str]]:
    """The largest error, and a line for each kind of thing that could not be compared."""
    try:
        if isinstance(candidate, Lowered):
            seen, hidden = observe_on_runtime(candidate, name, reference)
            random = reference.random_values - hidden
            gaps = _gap("The runtime shows only through later outputs", hidden)
            gaps += _gap("The runtime draws its own random numbers for", random)
            return compare(reference, seen, hidden | random), gaps
        program = candidate.program if isinstance(candidate, Result) else candidate
        return compare(reference, observe(reference.program, Instance(program), reference.calls)), []
    except CallFailed as failure:
        fail(reference, failure.index, f"only the new program fails: {failure}", failure.__cause__)


def _gap(why: str, names: set[str]) -> list[str]:
    listed = sorted(names)
    more = f" and {len(listed) - 3} more" if len(listed) > 3 else ""
    return [f"{why}: {', '.join(listed[:3])}{more}"] if listed else []


def _blame(references: Mapping[str, Reference], result: Result | Lowered) -> str:
    methods = {name: reference.program for name, reference in references.items()}

    def fails_without(passes: Sequence[str]) -> bool:
        disable = result.disabled.union(passes)
        if isinstance(result, Lowered):
            candidate: Candidate = lower(methods, result.target, disable=disable)
        else:
            candidate = pipeline.optimize(methods["forward"], result.target, disable=disable)
        try:
            _check(references, candidate)
        except VerificationError:
            return True
        return False

    try:
        if not fails_without(()):
            return "The fault is gone when the original is optimized again with default options."
        culprit = first_faulty_pass(
            [p for p in pipeline.PASS_NAMES if p not in result.disabled], fails_without
        )
    except InputError as refusal:
        return f"No pass can be named, since the result cannot be made again: {refusal}"
    if culprit is None:
        suspect = "lowering or the runtime" if isinstance(result, Lowered) else "functionalization"
        return f"The fault stays with every pass off, which leaves {suspect}."
    return f"The fault comes with the pass {culprit}: use disable=[{culprit!r}] or --disable {culprit}."
