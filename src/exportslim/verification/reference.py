"""What the original does on the calls, and how far another program may stray from it."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from exportslim.errors import InputError
from exportslim.verification.calls import Call
from exportslim.verification.distance import Distance, always_allowed, distance
from exportslim.verification.exactness import exact_values
from exportslim.verification.instance import Instance, guard_of, plain_tensors
from exportslim.verification.observation import CallFailed, Observation, equal_elements, identical, observe
from exportslim.verification.rounding import MARGIN, flip_undefined_zeros, round_differently, rounds_coarsely

# The most disturbed runs that are made. A random sign stays the same in all of the many once in 2**24.
_RUNS, _MANY_RUNS, _FEW_ELEMENTS = 6, 24, 256
# However sensitive a program is, a mean error above this is not rounding.
_CEILING, _COARSE_CEILING = 0.01, 0.25


class Reference:
    """``calls`` keeps those that the original accepts, and ``refused`` has a line for each of the others."""

    def __init__(self, program: ExportedProgram, calls: Sequence[Call], tolerance: float | None):
        self.program, self.calls, self.tolerance = program, list(calls), tolerance
        self.guard = guard_of(program)
        self.refused: list[str] = []
        self._disturbed: dict[tuple[int, bool, bool], list[Observation]] = {}
        while True:  # each turn that fails drops a call
            instance = Instance(program, self.guard)
            try:
                self.observations = observe(instance, self.calls)
                break
            except CallFailed as failure:
                self._drop(failure)
        self.start, self.unreached = instance.start, instance.unreached

    def unwritten(self, index: int, name: str) -> Any:
        """Return the value of an input or of state that the original left alone, or None if it has none."""
        kind, _, key = name.partition(" ")
        return (self.calls[index].arguments if kind == "input" else self.start).get(key)

    def must_be_exact(self, name: str) -> bool:
        return self.tolerance is None and name in self._exact_values

    def allows(self, index: int, name: str, want: torch.Tensor, found: Distance) -> bool:
        """Whether rounding, or else the caller's tolerance, explains an error in a value of one call."""
        if self.tolerance is not None:
            return found.largest <= self.tolerance
        if not found.largest or self.must_be_exact(name):
            return not found.largest
        if found.largest <= always_allowed(want.dtype):
            return True
        if math.isinf(found.largest) or found.gross > (_COARSE_CEILING if self._is_coarse else _CEILING):
            return False
        # A step of a level is rare, so a few elements need more runs to show one.
        is_sparse = self._is_coarse and want.numel() < _FEW_ELEMENTS
        largest = mean = 0.0
        for other in self._disturbed_values(index, name, _MANY_RUNS if is_sparse else _RUNS):
            honest = distance(want, other)
            if math.isfinite(honest.largest):
                largest, mean = max(largest, honest.largest), max(mean, honest.mean)
            if found.largest <= MARGIN * largest and found.mean <= MARGIN * mean:
                return True
        return False

    def allows_opposite_zeros(self, index: int, name: str, want: torch.Tensor, where: torch.Tensor) -> bool:
        """Whether each of these zeros may take either sign, for a correct kernel or in another rounding."""
        if self.tolerance is not None or self.must_be_exact(name):
            return self.tolerance is not None
        for other in self._disturbed_values(index, name, _MANY_RUNS, flips_zeros=True):
            where = where & equal_elements(want, other)
            if not where.any():
                return True
        return False

    @functools.cached_property
    def random_values(self) -> set[str]:
        """The outputs and writes that change with the seed."""
        undrawn = torch.Generator().manual_seed(0).get_state()
        if identical(self.observations[-1].generator, undrawn):
            return set()
        reseeded = observe(Instance(self.program), self.calls, seed=1)
        pairs = zip(self.observations, reseeded, strict=True)
        return {
            name for a, b in pairs for name, x in a.values.items() if not identical(x, b.values.get(name))
        }

    @functools.cached_property
    def explicit_program(self) -> ExportedProgram:
        """The program with what its tensor subclasses compute, such as quantizing, as nodes."""
        stored = {**self.program.state_dict, **self.program.constants}
        has_subclasses = not plain_tensors(stored).keys() <= stored.keys()
        return self.program.run_decompositions({}) if has_subclasses else self.program

    @functools.cached_property
    def _exact_values(self) -> set[str]:
        return exact_values(self.explicit_program, list(self.observations[0].outputs))

    @functools.cached_property
    def _is_coarse(self) -> bool:
        return rounds_coarsely(self.explicit_program.graph_module)

    def _disturbed_values(
        self, index: int, name: str, runs: int, flips_zeros: bool = False
    ) -> Iterator[torch.Tensor]:
        """Yield one value of one call from each of several runs that round differently."""
        want = self.observations[index].values.get(name)
        for seed in range(runs):
            key = seed, flips_zeros, name.startswith("state")  # state is large, and seldom asked for
            if key not in self._disturbed:
                self._disturbed[key] = self._disturbed_run(*key)
            other = self._disturbed[key][index].values.get(name)
            if (
                isinstance(other, torch.Tensor)
                and isinstance(want, torch.Tensor)
                and other.shape == want.shape
            ):
                yield other

    def _disturbed_run(self, seed: int, flips_zeros: bool, with_state: bool) -> list[Observation]:
        instance = Instance(self.explicit_program)
        round_differently(instance, seed)
        if flips_zeros:
            flip_undefined_zeros(instance, seed)
        try:
            return observe(instance, self.calls, with_state=with_state)
        except CallFailed as failure:
            raise InputError(
                f"The results differ, and the original fails once its rounding changes ({failure}), "
                "so what rounding explains is unknown. Pass a tolerance."
            ) from failure

    def _drop(self, failure: CallFailed) -> None:
        call = self.calls.pop(failure.index)
        if not call.optional:
            raise InputError(
                f"The original program fails on {call.description}: {failure}. "
                "Give verify inputs that it accepts, or set the program's example_inputs."
            ) from failure
        self.refused.append(f"The original refuses {call.description}: {failure}")
