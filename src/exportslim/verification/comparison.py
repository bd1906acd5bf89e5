"""Finding the first thing in which a program departs from the reference."""

import enum
from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any, NoReturn

import torch

from exportslim.errors import ExportslimError
from exportslim.verification.distance import distance, element_errors, is_inexact, opposite_zeros
from exportslim.verification.observation import Observation, identical
from exportslim.verification.reference import Reference


class Aspect(enum.Enum):
    VALUE = enum.auto()  # or the shape or dtype
    SIGN = enum.auto()  # of a zero
    OTHER = enum.auto()  # nothing that a result of an operator shows


class Mismatch(ExportslimError):
    """The first difference, with what it takes to look for its cause."""

    def __init__(self, reference: Reference, index: int, fault: str, aspect: Aspect = Aspect.OTHER):
        super().__init__(f"In call {index + 1}, on {reference.calls[index].description}, {fault}.")
        self.reference, self.calls, self.aspect = reference, reference.calls[: index + 1], aspect

    @property
    def meets_non_finite_values(self) -> bool:
        """Whether the original took, returned or wrote a NaN or an infinity in the calls so far."""
        pairs = zip(self.calls, self.reference.observations, strict=False)
        values = (x for call, seen in pairs for x in chain(call.values, seen.values.values()))
        return any(isinstance(x, torch.Tensor) and not x.isfinite().all() for x in values)


def compare(reference: Reference, seen: Sequence[Observation], unknown: Collection[str] = ()) -> float:
    """Raise ``Mismatch`` at the first difference, or return the largest error in a float.

    Args:
        unknown: The names of values that ``seen`` cannot show, or shows in dtype alone.
    """
    largest = 0.0
    for index, got in enumerate(seen):
        call = _CallComparison(reference, index, got, unknown)
        largest = max([largest, *call.value_errors()])
        call.check_memory_and_draws()
    return largest


class _CallComparison:
    def __init__(self, reference: Reference, index: int, got: Observation, unknown: Collection[str]):
        self._reference, self._index, self._unknown = reference, index, unknown
        self._want, self._got = reference.observations[index], got

    def value_errors(self) -> list[float]:
        want, got = self._want.values, self._got.values
        if list(self._want.outputs) != list(self._got.outputs):
            self._fail(f"the results were {list(self._want.outputs)} and are {list(self._got.outputs)}")
        errors = []
        for name in dict.fromkeys([*want, *got]):
            if name in self._unknown and name not in got:
                continue
            start = self._reference.unwritten(self._index, name)
            # State that only the new program has shows in later outputs, if it matters.
            if name in want or start is not None:
                errors.append(self._error(name, want.get(name, start), got.get(name, start)))
        return errors

    def check_memory_and_draws(self) -> None:
        want, got = self._want, self._got
        for output, other in sorted(got.aliases - want.aliases):
            self._fail(f"{output} now shares memory with {other}")
        for name, now in got.formats.items():
            if (before := want.formats[name]) and not set(before) <= set(now):
                self._fail(
                    f"{name} was {before[0]} in memory and is {now[0] if now else 'strided otherwise'}"
                )
        if got.generator is not None and not identical(want.generator, got.generator):
            self._fail("the programs draw different amounts from the random generator")

    def _error(self, name: str, want: Any, got: Any) -> float:
        if identical(want, got):
            return 0
        if isinstance(want, float) and isinstance(got, float):  # as precise as the tensor that it left
            want, got = torch.tensor(want), torch.tensor(got)
        if not (isinstance(want, torch.Tensor) and isinstance(got, torch.Tensor)):
            if name in self._unknown:
                return 0
            self._fail(f"{name} was {_sketch(want)} and is {_sketch(got)}")
        if want.dtype != got.dtype:
            self._fail(f"{name} had dtype {want.dtype} and has {got.dtype}", Aspect.VALUE)
        if name in self._unknown:
            return 0
        if want.shape != got.shape:
            self._fail(f"{name} had shape {list(want.shape)} and has {list(got.shape)}", Aspect.VALUE)
        found = distance(want, got)
        reference, index = self._reference, self._index
        if not reference.allows(index, name, want, found):
            is_exact = is_inexact(want) and reference.must_be_exact(name)
            how = "though it is only moved" if is_exact else "by more than rounding explains"
            self._fail(f"{name} differs {how}: {_worst(element_errors(want, got), want, got)}", Aspect.VALUE)
        flipped = opposite_zeros(want, got)
        if flipped.any() and not reference.allows_opposite_zeros(index, name, want, flipped):
            self._fail(f"{name} differs in the sign of a zero: {_worst(flipped, want, got)}", Aspect.SIGN)
        return found.largest if is_inexact(want) else 0

    def _fail(self, fault: str, aspect: Aspect = Aspect.OTHER) -> NoReturn:
        raise Mismatch(self._reference, self._index, fault, aspect)


def _worst(errors: torch.Tensor, want: torch.Tensor, got: torch.Tensor) -> str:
    where = torch.unravel_index(errors.double().argmax(), want.shape or (1,))[: want.dim()]
    old, new = want[where].item(), got[where].item()
    digits = 7 if f"{old:.7g}" != f"{new:.7g}" else 17
    element = f"element {[int(i) for i in where]}" if where else "it"
    return f"{element} was {old:.{digits}g} and is {new:.{digits}g}"


def _sketch(value: Any) -> str:
    return "a tensor" if isinstance(value, torch.Tensor) else repr(value)
