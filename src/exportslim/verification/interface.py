"""Whether a program takes every call that the original takes, judged without running either."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch.export import ExportedProgram

from exportslim.errors import VerificationError
from exportslim.graph import private, sizes
from exportslim.verification.calls import Call, declared_inputs
from exportslim.verification.instance import Guard, guard_of
from exportslim.verification.other_sizes import calls_of_many_sizes, extents_of
from exportslim.verification.trees import containers_of


def check_interface(original: ExportedProgram, new: ExportedProgram, call: Call) -> None:
    """Raise if the nesting of the results changed, a range of sizes shrank, or a guard was added."""
    before, after = (containers_of(program.call_spec.out_spec) for program in (original, new))
    for old_container, new_container in zip(before, after, strict=False):
        if old_container != new_container:
            raise VerificationError(f"The results came in a {old_container} and come in a {new_container}.")
    for fault in itertools.chain(_narrowed_ranges(original, new), _added_guards(original, new, call)):
        raise VerificationError(f"The new program takes fewer calls: {fault}.")


def _narrowed_ranges(original: ExportedProgram, new: ExportedProgram) -> Iterator[str]:
    pairs = zip(declared_inputs(original).items(), declared_inputs(new).values(), strict=True)
    for (name, before), after in pairs:
        for axis, (old, now) in enumerate(zip(extents_of(before), extents_of(after), strict=False)):
            if isinstance(old, torch.SymInt):
                (old_low, old_high), (low, high) = _range_of(original, old), _range_of(new, now)
                if low > max(old_low, 2) or high < old_high:  # export takes 0 and 1 on trust
                    what = f"axis {axis} of {name}" if isinstance(before, torch.Tensor) else name
                    yield f"{what} was from {old_low:g} to {old_high:g}, and is from {low:g} to {high:g}"


def _range_of(program: ExportedProgram, size: sizes.Size) -> tuple[float, float]:
    if sizes.is_static(size):
        return sizes.hint(size), sizes.hint(size)
    assert isinstance(size, torch.SymInt)
    bounds = program.range_constraints.get(private.expression_of(size))
    return (0, math.inf) if bounds is None else (float(bounds.lower), float(bounds.upper))


def _added_guards(original: ExportedProgram, new: ExportedProgram, call: Call) -> Iterator[str]:
    if not (probes := calls_of_many_sizes(original, call)):
        return
    old_guard, new_guard = guard_of(original), guard_of(new)
    if old_guard and new_guard:
        for probe in probes:
            if (refusal := _refusal(new_guard, probe)) and not _refusal(old_guard, probe):
                yield f"it refuses {probe.description} ({refusal})"


def _refusal(guard: Guard, call: Call) -> str | None:
    try:
        guard(*call.values)
    except (AssertionError, ZeroDivisionError) as refusal:
        return str(refusal)
    return None
