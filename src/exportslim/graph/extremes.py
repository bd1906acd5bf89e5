"""The largest value of a size's expression, given a range for each of its symbols.

Interval arithmetic alone is loose where a symbol occurs twice. With ``n`` from 2 to 64, it bounds
``n * n // (n // 2)`` by 4096. So the ranges are halved, and the part with the highest bound is halved again,
until that bound is a value that the expression takes (branch and bound).
"""

import functools
import heapq
import itertools
from typing import Any, TypeAlias

import sympy

from exportslim.graph import private

Box: TypeAlias = tuple[tuple[sympy.Symbol, Any, Any], ...]  # Each symbol has its lowest and highest value.

_MOST_SPLITS = 100  # After these the bound is still right, but may be loose.


@functools.lru_cache(4096)
def largest_value(expression: sympy.Expr, box: Box) -> Any:
    """Return a number that the expression never exceeds, which is infinite if none is found."""
    bound = _interval(expression, box)[1]
    if not all(low.is_Integer and high.is_Integer for _, low, high in box) or not _has_repeats(expression):
        return bound
    reached = _interval(expression, tuple((symbol, high, high) for symbol, _, high in box))[0]
    parts, order = list[tuple[Any, int, Box]](), itertools.count()
    for _ in range(_MOST_SPLITS):
        at = max(range(len(box)), key=lambda index: box[index][2] - box[index][1])
        symbol, low, high = box[at]
        if bound <= reached or low == high:
            break
        for half in ((symbol, low, (low + high) // 2), (symbol, (low + high) // 2 + 1, high)):
            part = (*box[:at], half, *box[at + 1 :])
            heapq.heappush(parts, (-min(_interval(expression, part)[1], bound), -next(order), part))
        negated, _, box = heapq.heappop(parts)
        bound = -negated
    return bound


def _has_repeats(expression: sympy.Expr) -> bool:
    return any(expression.count(symbol) > 1 for symbol in expression.free_symbols)


def _interval(expression: sympy.Expr, box: Box) -> tuple[Any, Any]:
    """Torch has no interval for a float power. With a positive base, its extremes lie at the corners."""
    for power in [x for x in sympy.preorder_traversal(expression) if type(x).__name__ == "FloatPow"]:
        bases, exponents = (_interval(operand, box) for operand in power.args)
        if bases[0] > 0 or (bases[0] == 0 and exponents[0] > 0):
            corners = [sympy.Float(float(a)) ** sympy.Float(float(b)) for a in bases for b in exponents]
            if all(corner.is_finite for corner in corners):
                box = (*box, (sympy.Dummy(real=True), sympy.Float(min(corners)), sympy.Float(max(corners))))
                expression = expression.xreplace({power: box[-1][0]})
    return private.interval_of(expression, box)
