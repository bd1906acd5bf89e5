"""What lies behind a mismatch: the first operator that differs, and the pass that brings the fault in."""

from collections.abc import Collection, Mapping

from torch.export import ExportedProgram

from exportslim import pipeline
from exportslim.errors import InputError, summary_of
from exportslim.lowering import Lowered, lower
from exportslim.pipeline import Result
from exportslim.verification.bisection import first_faulty_operator, first_faulty_pass
from exportslim.verification.candidate import Candidate, check_turns, program_of
from exportslim.verification.comparison import Aspect, Mismatch
from exportslim.verification.localization import describe, first_difference
from exportslim.verification.observation import CallFailed
from exportslim.verification.reference import Reference


def diagnose(
    references: Mapping[str, Reference], method: str, candidate: Candidate, mismatch: Mismatch, bisect: bool
) -> list[str]:
    """Return sentences on the cause of a mismatch. Only with ``bisect`` is anything made again."""
    reference = references[method]
    operator = _operator_in_graph(reference, method, candidate, mismatch)
    sentences = [operator] if operator else []
    if not bisect or isinstance(candidate, ExportedProgram):
        return sentences
    methods = {name: each.program for name, each in references.items()}

    def fails_without(passes: Collection[str]) -> bool:
        return _fails(method, reference, _made_again(candidate, methods, passes))

    try:
        if not fails_without(()):
            return [
                *sentences,
                "The fault is gone when the original is optimized again with default options.",
            ]
        passes = [name for name in _switches_of(candidate) if name not in candidate.disabled]
        culprit = first_faulty_pass(passes, fails_without)
    except InputError as refusal:
        return [*sentences, f"No pass can be named, since the result cannot be made again: {refusal}"]
    if operator is None and isinstance(candidate, Lowered):
        sentences += _operator_on_runtime(reference, candidate)
    if culprit is None:
        suspect = "lowering or the runtime" if isinstance(candidate, Lowered) else "functionalization"
        return [*sentences, f"The fault stays with everything optional switched off, which leaves {suspect}."]
    advice = f"use disable=[{culprit!r}] or --disable {culprit}"
    kind = "pass" if culprit in pipeline.pass_names_of(candidate.target) else "stage"
    return [*sentences, f"The fault comes with the {kind} {culprit}: {advice}."]


def _switches_of(result: Result | Lowered) -> list[str]:
    """Return the names of the passes, and for a ``.pte`` then those of the optional stages of lowering."""
    if not isinstance(result, Lowered):
        return pipeline.pass_names_of(result.target)
    from exportslim.lowering.pipeline import switches_of  # This imports ExecuTorch.

    return switches_of(result.target)


def _operator_in_graph(reference: Reference, method: str, new: Candidate, mismatch: Mismatch) -> str | None:
    """Look for the operator in PyTorch. For a ``.pte``, that shows every fault but the runtime's."""
    if mismatch.aspect is Aspect.OTHER:
        return None
    program = new.edge_programs[method] if isinstance(new, Lowered) else program_of(new)
    try:
        by_sign = mismatch.aspect is Aspect.SIGN
        return first_difference(reference.explicit_program, program, mismatch.calls, by_sign)
    except CallFailed:  # The graph has an operator that only the runtime knows.
        return None


def _operator_on_runtime(reference: Reference, lowered: Lowered) -> list[str]:
    """Lower ever shorter starts of the program, since the runtime shows no value inside a delegate."""

    def fails(start: ExportedProgram) -> bool:
        shorter = Reference(start, reference.calls, reference.tolerance)
        return _fails("forward", shorter, _made_again(lowered, {"forward": start}, ()))

    try:
        node = first_faulty_operator(reference.program, fails)
    except Exception as error:  # ExecuTorch raises what it likes, and the mismatch must still be reported
        return [f"No operator can be named, since a part of the program fails alone: {summary_of(error)}."]
    return [f"On the runtime, the first operator that differs is {describe(node)}."] if node else []


def _made_again(
    result: Result | Lowered, methods: Mapping[str, ExportedProgram], without: Collection[str]
) -> Result | Lowered:
    disable = result.disabled.union(without)
    if isinstance(result, Lowered):
        return lower(methods, result.target, disable=disable)
    return pipeline.optimize(methods["forward"], result.target, disable=disable)


def _fails(method: str, reference: Reference, candidate: Candidate) -> bool:
    try:
        check_turns([(method, reference)], candidate)
    except Mismatch:
        return True
    return False
