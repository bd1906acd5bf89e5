"""Splitting the user's calls into those that calibration sees and those that confirm the error."""

import random
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch.export import ExportedProgram

from exportslim.errors import InputError
from exportslim.graph.journal import label_of
from exportslim.ops.effects import is_random
from exportslim.verification.calls import Call, example_call
from exportslim.verification.execution import Programs, written_by_any
from exportslim.verification.inputs import read_calls

_HELD_OUT_SHARE = 1 / 4


class EvidenceWarning(UserWarning):
    """The measured error cannot be trusted."""


@dataclass(frozen=True)
class Calls:
    """The calls in the order of use, and the positions of those that calibration must not see."""

    all: list[Call]
    held_out: frozenset[int]
    remarks: list[str]  # what weakens an error that is measured on them
    are_real: bool = True  # Otherwise they give only the sizes, and nothing is calibrated.


def calls_for(programs: ExportedProgram | Programs, inputs: Any) -> Calls:
    methods = {"forward": programs} if isinstance(programs, ExportedProgram) else programs
    found = _given_or_examples(programs, inputs)
    held_out: list[int] = []
    # Calibration must then see the first call, which is like no other: a first token has huge activations.
    has_state = bool(written_by_any(methods))
    for name in methods:
        own = [index for index, call in enumerate(found) if call.method == name]
        if not own:
            raise InputError(f"The inputs have no call of {name!r}. Pass at least one for each method.")
        count = max(round(len(own) * _HELD_OUT_SHARE), 1) if len(own) > 1 else 0
        # At random, since a data set may be sorted or periodic.
        held_out += random.Random(0).sample(own[1:] if has_state else own, count)
    calls = Calls(found, frozenset(held_out), list(_doubts(methods, found)))
    for remark in calls.remarks:
        warnings.warn(remark, EvidenceWarning, stacklevel=3)
    return calls


def unmeasured_calls_for(programs: ExportedProgram | Programs, inputs: Any) -> Calls:
    """Return the calls with none held out, since no error is to be confirmed."""
    return Calls(_given_or_examples(programs, inputs), frozenset(), [], are_real=inputs is not None)


def checking_calls_for(programs: ExportedProgram | Programs, inputs: Any) -> Calls:
    """Return the calls for a scheme that is fitted to none. There are none if a method has no example."""
    methods = [programs] if isinstance(programs, ExportedProgram) else programs.values()
    has_calls = inputs is not None or all(each.example_inputs for each in methods)
    return Calls(_given_or_examples(programs, inputs) if has_calls else [], frozenset(), [])


def _given_or_examples(programs: ExportedProgram | Programs, inputs: Any) -> list[Call]:
    if inputs is not None:
        return read_calls(programs, inputs, to_calibrate=True)
    methods = {"forward": programs} if isinstance(programs, ExportedProgram) else programs
    return [replace(example_call(each), method=name) for name, each in methods.items()]


def _doubts(methods: Programs, calls: list[Call]) -> Iterator[str]:
    if lone := [name for name, count in Counter(call.method for call in calls).items() if count == 1]:
        which = f" of {', '.join(lone)}" if len(methods) > 1 else ""
        yield (
            f"The error is measured on the one call{which} that calibration saw, which is little evidence. "
            "Give 16 or more real calls as inputs."
        )
    if draw := next(
        (node for each in methods.values() for node in each.graph.nodes if is_random(node)), None
    ):
        yield (
            f"The program draws random numbers in {label_of(draw)}, and their noise counts as error. "
            "Call model.eval() before exporting, or pass the noise as an input."
        )
