"""What the original does on the calls, and how far another program may stray from it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from exportslim.errors import InputError
from exportslim.verification.calls import Call
from exportslim.verification.distance import Distance, always_allowed, distance
from exportslim.verification.instance import Instance
from exportslim.verification.observation import CallFailed, Observation, identical, observe
from exportslim.verification.rounding import round_differently, rounds_coarsely

# An error is rounding if it is within this factor of what any of so many disturbed runs shows.
_MARGIN, _DISTURBED_RUNS = 3, 6
# However sensitive a program is, a mean error above this is not rounding.
_CEILING, _COARSE_CEILING = 0.01, 0.25


class Reference:
    """``calls`` keeps those that the original accepts, and ``refused`` has a line for each of the others."""

    def __init__(self, program: ExportedProgram, calls: Sequence[Call], tolerance: float | None):
        self.program, self.calls, self._tolerance = program, list(calls), tolerance
        self.refused: list[str] = []
        self._disturbed: list[list[Observation]] = []
        while True:  # each turn that fails drops a call
            instance = Instance(program)
            try:
                self.observations = observe(program, instance, self.calls)
                break
            except CallFailed as failure:
                self._drop(failure)
        self.start, self.unreached = instance.start, instance.unreached

    def unwritten(self, index: int, name: str) -> Any:
        """The value of an input or of state that the original left alone; None if it has no such."""
        kind, _, key = name.partition(" ")
        return (self.calls[index].arguments if kind == "input" else self.start).get(key)

    def allows(self, index: int, name: str, want: torch.Tensor, found: Distance) -> bool:
        if self._tolerance is not None:
            return found.largest <= self._tolerance
        if found.largest <= always_allowed(want.dtype):
            return True
        if math.isinf(found.largest) or found.gross > self._ceiling:
            return False
        largest = mean = 0.0
        for run in range(_DISTURBED_RUNS):
            other = self._disturbed_run(run)[index].values.get(name)
            if isinstance(other, torch.Tensor) and other.shape == want.shape:
                honest = distance(want, other)
                if math.isfinite(honest.largest):
                    largest, mean = max(largest, honest.largest), max(mean, honest.mean)
            if found.largest <= _MARGIN * largest and found.mean <= _MARGIN * mean:
                return True
        return False

    @functools.cached_property
    def random_values(self) -> set[str]:
        """The outputs and writes that change with the seed."""
        undrawn = torch.Generator().manual_seed(0).get_state()
        if identical(self.observations[-1].generator, undrawn):
            return set()
        reseeded = observe(self.program, Instance(self.program), self.calls, seed=1)
        pairs = zip(self.observations, reseeded, strict=True)
        return {
            name for a, b in pairs for name, x in a.values.items() if not identical(x, b.values.get(name))
        }

    @functools.cached_property
    def _ceiling(self) -> float:
        return _COARSE_CEILING if rounds_coarsely(self.program.graph_module) else _CEILING

    def _disturbed_run(self, run: int) -> list[Observation]:
        if run == len(self._disturbed):
            instance = Instance(self.program)
            round_differently(instance.module, seed=run)
            try:
                self._disturbed.append(observe(self.program, instance, self.calls))
            except CallFailed as failure:
                raise InputError(
                    f"The results differ, and the original fails once its rounding changes ({failure}), "
                    "so what rounding explains is unknown. Pass a tolerance."
                ) from failure
        return self._disturbed[run]

    def _drop(self, failure: CallFailed) -> None:
        call = self.calls.pop(failure.index)
        if not call.optional:
            raise InputError(
                f"The original program fails on {call.description}: {failure}. "
                "Give verify inputs that it accepts, or set the program's example_inputs."
            ) from failure
        self.refused.append(f"The original refuses {call.description}: {failure}")
