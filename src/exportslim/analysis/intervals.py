"""Interval arithmetic: the least and the most that a call's elements can be, given its operands'."""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from exportslim.graph.nodes import arguments, dtype_of, name_of, source_of
from exportslim.ops.families import CONJUNCTIONS, COPIES, EXPANDS, PERMUTES, SLICES, is_reshape


class Interval(NamedTuple):
    """Closed at both ends, and free of NaN. Where an interval is None, a float can be anything."""

    low: float
    high: float


FALSE, TRUE = Interval(0, 0), Interval(1, 1)

# Each element of the result is one of the first operand's, perhaps cast.
_PICKS = COPIES | EXPANDS | PERMUTES | SLICES | {"embedding", "index", "index_select", "gather", "repeat"}
# Monotonic in each operand while the other is fixed, so that the extremes are at the corners.
_MONOTONIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "rsub": lambda a, b: b - a,
    "mul": operator.mul,
    "div": operator.truediv,
    "maximum": max,
    "minimum": min,
    "neg": operator.neg,
}
_COMPARISONS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
_LOGIC: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(CONJUNCTIONS, min),
    **dict.fromkeys(("logical_or", "bitwise_or", "__or__"), max),
    **dict.fromkeys(("logical_not", "bitwise_not"), operator.not_),
}
_FILLED_WITH = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_FILLS = {"full": "fill_value", "full_like": "fill_value", "scalar_tensor": "s"}
_LARGEST_END = 2**62  # No range that starts at a fixed number and counts by one gets so far.

Lookup = Callable[[Node], Interval | None]


def any_of(dtype: torch.dtype) -> Interval | None:
    if dtype.is_floating_point or dtype.is_complex:
        return None
    return Interval(0, 1) if dtype == torch.bool else Interval(torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def hull(a: Interval | None, b: Interval | None) -> Interval | None:
    return Interval(min(a.low, b.low), max(a.high, b.high)) if a and b else None


def interval_of(node: Node, lookup: Lookup) -> Interval | None:
    """Return the interval of a tensor's elements. ``lookup`` gives those of its operands."""

    def of(argument: Any) -> Interval | None:
        if isinstance(argument, Node):
            return lookup(argument)
        return Interval(argument, argument) if isinstance(argument, int | float) else None

    return _cast(_computed(node, of), dtype_of(node))


def _computed(node: Node, of: Callable[[Any], Interval | None]) -> Interval | None:
    name, args = name_of(node), arguments(node)
    if name in _PICKS or is_reshape(node):
        return of(source_of(node))
    if name in _FILLED_WITH:
        return of(_FILLED_WITH[name])
    if name in _FILLS:
        return of(args[_FILLS[name]])
    if name == "arange" and all(isinstance(args.get(key, 0), int) for key in ("start", "step")):
        return Interval(args.get("start", 0), _LARGEST_END) if args.get("step", 1) == 1 else None
    if name == "where" and len(args) == 3:
        return _choice(*map(of, args.values()))
    if name == "masked_fill":
        return _choice(of(args["mask"]), of(args["value"]), of(args["self"]))
    if name == "clamp":
        low = Interval(-math.inf, -math.inf) if args["min"] is None else of(args["min"])
        high = Interval(math.inf, math.inf) if args["max"] is None else of(args["max"])
        return _at_corners(min, _at_corners(max, of(args["self"]), low), high)
    operands = [args[key] for key in ("self", "other") if key in args]
    if name in _LOGIC and dtype_of(node) == torch.bool:
        return _at_corners(_LOGIC[name], *(_cast(of(x), torch.bool) for x in operands))
    if name in (*_COMPARISONS, "eq", "ne"):
        dtype = torch.result_type(*(_example(x) for x in operands))
        return _compared(name, *(_cast(of(x), dtype) for x in operands))
    if name in _MONOTONIC and args.get("alpha", 1) == 1 and args.get("rounding_mode") is None:
        intervals = [_cast(of(x), dtype_of(node)) for x in operands]
        if name == "div" and (divisor := intervals[1]) and divisor.low <= 0 <= divisor.high:
            return None
        if name == "mul" and _may_be_zero_times_infinity(*intervals):
            return None
        return _at_corners(_MONOTONIC[name], *intervals)
    return None


def _example(argument: Any) -> Any:
    value = argument.meta["val"] if isinstance(argument, Node) else argument
    if isinstance(value, torch.Tensor):
        return torch.empty([1] * min(value.dim(), 1), dtype=value.dtype)
    return 0.0 if isinstance(value, float | torch.SymFloat) else 0


def _at_corners(function: Callable[..., Any], *operands: Interval | None) -> Interval | None:
    known = [x for x in operands if x]
    if len(known) < len(operands):
        return None
    values = list(itertools.starmap(function, itertools.product(*known)))
    return None if any(map(math.isnan, values)) else Interval(min(values), max(values))


def _choice(test: Interval | None, chosen: Interval | None, other: Interval | None) -> Interval | None:
    return chosen if test == TRUE else other if test == FALSE else hull(chosen, other)


def _compared(name: str, a: Interval | None, b: Interval | None) -> Interval | None:
    if name in _COMPARISONS:
        return _at_corners(_COMPARISONS[name], a, b)
    if not a or not b:
        return None
    if a.high < b.low or b.high < a.low:
        return FALSE if name == "eq" else TRUE
    return (TRUE if name == "eq" else FALSE) if a.low == a.high == b.low == b.high else None


def _may_be_zero_times_infinity(a: Interval | None, b: Interval | None) -> bool:
    return bool(
        a and b and any(x.low <= 0 <= x.high and any(map(math.isinf, y)) for x, y in [(a, b), (b, a)])
    )


def _cast(interval: Interval | None, dtype: torch.dtype) -> Interval | None:
    """Rounding is monotonic. An integer that overflows can be anything."""
    widest = any_of(dtype)
    if interval is None or dtype.is_complex or any(map(math.isnan, interval)):
        return widest
    if dtype == torch.bool:
        return FALSE if interval == FALSE else widest if interval.low <= 0 <= interval.high else TRUE
    if widest:
        fits = widest.low <= interval.low and interval.high <= widest.high
        return Interval(*map(math.trunc, interval)) if fits else widest
    return Interval(*torch.tensor(list(map(float, interval)), dtype=torch.float64).to(dtype).tolist())
