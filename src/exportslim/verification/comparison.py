"""Finding the first thing in which a program departs from the reference."""

from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import torch

from exportslim.errors import VerificationError
from exportslim.verification.distance import distance, element_errors, is_inexact
from exportslim.verification.observation import Observation, identical
from exportslim.verification.reference import Reference


def compare(reference: Reference, seen: Sequence[Observation], unknown: Collection[str] = ()) -> float:
    """Raises at the first difference, or returns the largest error in a float.

    Args:
        unknown: The names of values that ``seen`` cannot show, or shows in dtype alone.
    """
    largest = 0.0
    for index, got in enumerate(seen):
        call = _CallComparison(reference, index, got, unknown)
        largest = max([largest, *call.value_errors()])
        call.check_memory_and_draws()
    return largest


def fail(reference: Reference, index: int, fault: str, cause: BaseException | None = None) -> NoReturn:
    raise VerificationError(
        f"In call {index + 1}, on {reference.calls[index].description}, {fault}."
    ) from cause


class _CallComparison:
    def __init__(self, reference: Reference, index: int, got: Observation, unknown: Collection[str]):
        self._reference, self._index, self._unknown = reference, index, unknown
        self._want, self._got = reference.observations[index], got

    def value_errors(self) -> list[float]:
        want, got = self._want.values, self._got.values
        if list(self._want.outputs) != list(self._got.outputs):
            self._fail(f"the results were {list(self._want.outputs)} and are {list(self._got.outputs)}")
        errors = []
        for name in want | got:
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
            self._fail(f"{name} had dtype {want.dtype} and has {got.dtype}")
        if name in self._unknown:
            return 0
        if want.shape != got.shape:
            self._fail(f"{name} had shape {list(want.shape)} and has {list(got.shape)}")
        found = distance(want, got)
        if not self._reference.allows(self._index, name, want, found):
            where = torch.unravel_index(element_errors(want, got).argmax(), want.shape or (1,))[: want.dim()]
            element = f"element {[int(i) for i in where]}" if where else "it"
            values = f"was {want[where].item():.7g} and is {got[where].item():.7g}"
            self._fail(f"{name} differs by more than rounding explains: {element} {values}")
        return found.largest if is_inexact(want) else 0

    def _fail(self, fault: str) -> NoReturn:
        fail(self._reference, self._index, fault)


def _sketch(value: Any) -> str:
    return "a tensor" if isinstance(value, torch.Tensor) else repr(value)
