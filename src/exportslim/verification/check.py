"""``verify``: choose the calls, run both programs, and say what differs or what was covered."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.export import ExportedProgram

from exportslim.analysis.aliases import written_state
from exportslim.errors import InputError, VerificationError
from exportslim.isolation import isolated
from exportslim.lowering import Lowered
from exportslim.report import units
from exportslim.verification.calls import Call, example_call, varied_calls
from exportslim.verification.candidate import Candidate, Findings, Turn, check_turns, program_of
from exportslim.verification.comparison import Mismatch
from exportslim.verification.diagnosis import diagnose
from exportslim.verification.execution import Programs
from exportslim.verification.inputs import read_calls
from exportslim.verification.interface import check_interface
from exportslim.verification.masks import calls_with_other_masks
from exportslim.verification.needs import check_file_fits
from exportslim.verification.on_runtime import shared_state_of
from exportslim.verification.other_sizes import resized_calls
from exportslim.verification.positions import unreached_slots, with_later_positions
from exportslim.verification.reference import Reference
from exportslim.verification.sequence import turns_of


@dataclass(frozen=True)
class Verification:
    """What a successful ``verify`` covered.

    Attributes:
        calls: The inputs of each call, in words.
        largest_error: The largest difference between the two programs in any one float, relative to the
            element plus its tensor's median magnitude.
        unreached: The branches and loop bodies of the original that no call ran.
        unchecked: All else that was left out, and why.
        subject: What was run and compared with the original, in words.
    """

    calls: tuple[str, ...]
    largest_error: float
    unreached: tuple[str, ...]
    unchecked: tuple[str, ...]
    subject: str = "the new program"

    def __str__(self) -> str:
        return self.describe()

    def describe(self, original: str = "the original program") -> str:
        """Return the verdict in sentences, with these words for the program that served as the original."""
        calls = units.counted(len(self.calls), "call")
        inputs = "; ".join(dict.fromkeys(self.calls))
        lines = [
            f"Same results: {self.subject} matches {original} in {calls}, on {inputs}.",
            f"The worst single element of the two differs by {self.largest_error:.1e} of its size, which is "
            "within the allowance for rounding."
            if self.largest_error
            else "The two agree exactly.",
        ]
        return "\n".join([*lines, *(f"Never reached: {body}" for body in self.unreached), *self.unchecked])


@isolated()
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
        inputs: One call, or an iterable of successive calls. For several methods, a dict of those by method,
            or ``(method, call)`` pairs to run in turn on shared state.
            By default the example inputs, other sizes of their dynamic dimensions, other masks and later
                positions.
        tolerance: The largest relative error to accept. By default, what rounding does to the original.
        bisect: Whether to make a faulty result of ``optimize`` or ``lower`` again, to find the cause.
    """
    methods = _methods(original, optimized)
    if tolerance is not None and not tolerance >= 0:
        raise InputError(f"The tolerance is {tolerance}. Pass a relative error of 0 or more, such as 1e-4.")
    if isinstance(optimized, Lowered):
        check_file_fits(methods.values(), optimized)
    if isinstance(original, ExportedProgram):
        inputs = {"forward": inputs}
    if inputs is None or isinstance(inputs, Mapping):
        return _verify_each_alone(methods, optimized, inputs or {}, tolerance, bisect)
    return _verify_in_turn(methods, optimized, read_calls(methods, inputs), tolerance)


def _verify_each_alone(
    methods: Programs, optimized: Candidate, inputs: Mapping[str, Any], tolerance: float | None, bisect: bool
) -> Verification:
    if unknown := inputs.keys() - methods.keys():
        raise InputError(f"The inputs name {sorted(unknown)}, but the methods are {sorted(methods)}.")
    is_lowered = isinstance(optimized, Lowered)
    references = {
        name: _reference(program, inputs.get(name), tolerance, is_lowered)
        for name, program in methods.items()
    }
    findings = []
    for name, reference in references.items():
        try:
            findings += check_turns([(name, reference)], optimized)
        except Mismatch as mismatch:
            prefix = f"{name}: " if len(references) > 1 else ""
            causes = diagnose(references, name, optimized, mismatch, bisect)
            raise VerificationError(" ".join([f"{prefix}{mismatch}", *causes])) from mismatch.__cause__
        if not isinstance(optimized, Lowered):
            check_interface(reference.program, program_of(optimized), reference.calls[0])
    shared = [f"state {name}" for name in shared_state_of(optimized)]
    gaps = [f"Each method ran alone, so none saw another's writes to: {_some_of(shared)}"] if shared else []
    return _coverage(list(references.items()), findings, gaps)


def _verify_in_turn(
    methods: Programs, lowered: Candidate, calls: list[Call], tolerance: float | None
) -> Verification:
    turns = list(turns_of(methods, calls, tolerance, shared_state_of(lowered)))
    try:
        findings = check_turns(turns, lowered)
    except Mismatch as mismatch:
        failed = [reference for _, reference in turns].index(mismatch.reference)
        earlier = sum(len(reference.calls) for _, reference in turns[:failed])
        message = f"{turns[failed][0]}, after {earlier} earlier calls: {mismatch}"
        raise VerificationError(message) from mismatch.__cause__
    unused = [f"No call ran the method {name}" for name in methods if name not in dict(turns)]
    return _coverage(turns, findings, unused)


def _methods(original: Any, optimized: Any) -> Programs:
    if not isinstance(optimized, Candidate):
        raise InputError(
            f"Cannot verify a {type(optimized).__name__}. "
            "Pass an ExportedProgram, or what optimize or lower returned."
        )
    is_several = isinstance(original, Mapping) and original and isinstance(optimized, Lowered)
    methods = original if is_several else {"forward": original}
    if not all(isinstance(each, ExportedProgram) for each in methods.values()):
        raise InputError(
            f"The original is a {type(original).__name__}. "
            "Pass the ExportedProgram, or the dict of them, that was given to optimize or lower."
        )
    if isinstance(optimized, Lowered) and (absent := sorted(methods.keys() - optimized.edge_programs.keys())):
        names = ", ".join(sorted(optimized.edge_programs))
        raise InputError(f"The file has no method {absent[0]!r}. Pass a dict of its methods: {names}.")
    return methods


def _reference(program: ExportedProgram, inputs: Any, tolerance: float | None, is_lowered: bool) -> Reference:
    if inputs is not None:
        calls = read_calls(program, inputs)
        # A lone call is made again, which shows what it left behind.
        again = [replace(calls[0], optional=True)] if len(calls) == 1 else []
        return Reference(program, calls + again, tolerance)
    example = example_call(program)
    others = varied_calls(example) + resized_calls(program, example, unbounded_may_grow=not is_lowered)
    others += calls_with_other_masks(program, example)
    # Coming back to the example shows what the calls before it left behind.
    reference = Reference(program, [example, *others, example], tolerance)
    if (calls := with_later_positions(reference)) is reference.calls:
        return reference
    extended = Reference(program, calls, tolerance)
    extended.refused[:0] = reference.refused
    return extended


def _coverage(turns: Sequence[Turn], findings: Sequence[Findings], other_gaps: list[str]) -> Verification:
    calls, unreached = [], []
    unchecked = [found.caveat for found in findings if found.caveat]
    for (name, reference), found in zip(turns, findings, strict=True):
        prefix = f"{name}: " if len(turns) > 1 else ""
        gaps = {**found.gaps, "The calls do not reach both ends of": unreached_slots(reference)}
        gaps["No call changed"] = _unchanged_state(reference)
        listed = [f"{why}: {_some_of(names)}" for why, names in gaps.items() if names]
        calls += [prefix + call.description for call in reference.calls]
        unreached += [prefix + body for body in reference.unreached]
        unchecked += [prefix + gap for gap in reference.refused + listed]
    largest = max(found.largest_error for found in findings)
    subject = " or ".join(dict.fromkeys(found.subject for found in findings))
    all_gaps = tuple(dict.fromkeys(unchecked + other_gaps))
    return Verification(tuple(calls), largest, tuple(unreached), all_gaps, subject)


def _unchanged_state(reference: Reference) -> set[str]:
    changed = {name for seen in reference.observations for name in seen.written}
    return {f"state {name}" for name in written_state(reference.program)} - changed


def _some_of(names: Collection[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")
