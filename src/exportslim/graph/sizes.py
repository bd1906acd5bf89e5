"""Sizes that may be symbolic. Legality asks what is known for every input; only cost uses hints."""

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from exportslim.graph import private

# An int or a torch.SymInt, whose type stubs lack most arithmetic.
Size: TypeAlias = Any
Shape: TypeAlias = Sequence[Size]

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_DATA_DEPENDENT_GUESS = 64


def simplified(size: Size) -> Size:
    """Return a plain int wherever the symbols have cancelled."""
    if type(size) is torch.SymInt and (expression := private.expression_of(size)).is_number:
        return int(expression)
    return size


def is_static(*sizes: Size) -> bool:
    return all(isinstance(simplified(size), int) for size in sizes)


def depends_on_data(size: Size) -> bool:
    return isinstance(size, SYMBOLIC) and bool(free_unbacked_symbols(size))


def key(size: Size) -> Hashable:
    """Return what may stand for a size in a set, where a SymInt may not."""
    if type(size) is int:
        return size
    size = simplified(size)
    return private.expression_of(size) if isinstance(size, SYMBOLIC) else size


def same(a: Size, b: Size) -> bool:
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return not _refuted(operator.eq, a, b) and (key(a) == key(b) or statically_known_true(a == b))


def at_most(a: Size, b: Size) -> bool:
    if isinstance(a, int) and isinstance(b, int):
        return a <= b
    return not _refuted(operator.le, a, b) and statically_known_true(a <= b)


def _refuted(claim: Callable[[int, int], bool], a: Size, b: Size) -> bool:
    """Whether the example's sizes are a counterexample, which saves asking sympy for a proof."""
    x, y = (private.example_of(size) if isinstance(size, torch.SymInt) else size for size in (a, b))
    return x is not None and y is not None and not claim(x, y)


def is_one(size: Size) -> bool:
    return size == 1 if type(size) is int else key(size) == 1


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def is_empty(shape: Shape) -> bool:
    return 0 in map(key, shape)


def product(sizes: Iterable[Size]) -> Size:
    return simplified(math.prod(sizes))


def quotient(a: Size, b: Size) -> Size | None:
    """Return ``a / b`` where that is a whole number for every input."""
    if same(a, b):
        return 1
    if key(b) == 0 or _refuted(lambda x, y: y == 0 or x % y == 0, a, b) or not same(a % b, 0):
        return None
    return simplified(a // b)


def reshape_steps(before: Shape, after: Shape) -> list[Shape]:
    """Return the shapes to go through, so that torch can trace each step for every input.

    Torch asks the example whether one size divides another. With an even ``n`` it takes ``[n, 6]`` to ``[2, 3
    * n]`` by halving ``n``, and records sizes that hold for no odd one. A flat tensor asks nothing.
    """
    if same_shape(before, after):
        return []
    is_plain = min(len(before), len(after)) <= 1 or is_static(*before) or is_empty(before)
    return [after] if is_plain or _divides_alike(before, after) else [[product(before)], after]


def _divides_alike(before: Shape, after: Shape) -> bool:
    """Whether each new axis ends within the same old axis for every input."""
    waiting, held = list(before), 1
    for length in after:
        while (rest := quotient(held, length)) is None:
            is_too_short = quotient(length, held) is not None or at_most(held + 1, length)
            if not waiting or not (is_too_short or is_static(held, length)):
                return False
            held *= waiting.pop(0)
        held = rest
    return True


def hint(size: Size) -> int:
    return size if isinstance(size, int) else int(private.example_of(size, _DATA_DEPENDENT_GUESS) or 0)


def hinted_numel(shape: Shape) -> int:
    return math.prod(map(hint, shape))


def hinted_bytes(tensor: torch.Tensor) -> int:
    return hinted_numel(tensor.shape) * tensor.element_size()
