"""Choosing an option for each layer: the most gain whose measured error is within the limit.

Estimated errors add up, so the choice for a budget of estimated error is a knapsack, which a greedy
pass solves nearly. A few measurements then find the budget at which the real error meets the limit.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from exportslim.quantization.layers import Layer
from exportslim.quantization.options import Option

Plan = Mapping[Layer, Option]

_MOST_TRIALS = 5  # once one has fitted
_WORTH_A_TRIAL = 0.015  # of the objective
_AIM = 0.93  # of the limit, so that a trial is more likely to fit than not


def estimated_error(plan: Plan) -> float:
    return math.sqrt(sum(option.variance for option in plan.values()))


class Knapsack:
    """``options`` has each layer's float form first. ``objective`` is what to make small."""

    def __init__(self, options: Mapping[Layer, Sequence[Option]], objective: Callable[[Option], float]):
        self.floats: Plan = {layer: each[0] for layer, each in options.items()}
        self.objective = objective
        moves = [move for each in options.values() for move in self._convex_hull(each)]
        self._moves = sorted(moves, key=lambda move: self._error_for_gain(*move))
        self.can_gain = bool(moves)
        self.least_error = math.sqrt(min((new.variance for _, new in moves), default=0))

    def plan(self, error: float) -> Plan:
        """Return the best plan whose estimated error is at most this."""
        plan, left = dict(self.floats), error**2 * (1 + 1e-9)
        for old, new in self._moves:
            if plan[old.layer] is old and new.variance - old.variance <= left:
                plan[old.layer] = new
                left -= new.variance - old.variance
        return plan

    def _convex_hull(self, options: Sequence[Option]) -> list[tuple[Option, Option]]:
        moves, old = [], options[0]
        while better := [each for each in options if self.objective(each) < self.objective(old)]:
            moves.append(min(((old, new) for new in better), key=lambda move: self._error_for_gain(*move)))
            old = moves[-1][1]
        return moves

    def _error_for_gain(self, old: Option, new: Option) -> float:
        return (new.variance - old.variance) / (self.objective(old) - self.objective(new))


def smallest_plan(options: Mapping[Layer, Sequence[Option]], spare: float) -> Plan:
    """Return each layer's smallest quantized form, and then spend a share more where it saves most error."""
    quantized = {layer: each[1:] or each for layer, each in options.items()}
    plan = {layer: min(each, key=lambda o: (o.bytes, o.variance)) for layer, each in quantized.items()}
    best = (min(each, key=lambda o: (o.variance, o.bytes)) for each in quantized.values())
    moves = [(plan[new.layer], new) for new in best if new.bytes > plan[new.layer].bytes]
    left = spare * sum(option.bytes for option in plan.values())
    for old, new in sorted(moves, key=lambda m: (m[1].variance - m[0].variance) / (m[1].bytes - m[0].bytes)):
        if new.bytes - old.bytes <= left:
            plan[new.layer] = new
            left -= new.bytes - old.bytes
    return plan


@dataclass(frozen=True)
class _Point:
    estimated: float
    measured: float


def search(knapsack: Knapsack, measure: Callable[[Plan], float], limit: float, ceiling: float) -> Plan:
    """Return the best plan that was measured within ``limit``, or the float one.

    No plan is tried whose estimated error is above ``ceiling``.
    """

    def total(plan: Plan) -> float:
        return sum(map(knapsack.objective, plan.values()))

    best, fits, fails = knapsack.floats, _Point(0, 0), None
    budget, trials, misses = max(limit, knapsack.least_error), 0, 0
    while trials < _MOST_TRIALS or best is knapsack.floats:
        plan = knapsack.plan(min(budget, ceiling))
        margin = 0 if best is knapsack.floats else _WORTH_A_TRIAL
        if total(plan) >= total(best) * (1 - margin) or (fails and estimated_error(plan) >= fails.estimated):
            break
        point = _Point(estimated_error(plan), measure(plan))
        trials += 1
        if point.measured <= limit:
            best, fits = plan, point
        else:
            fails, misses = point, misses + 1
        budget = _next_budget(fits, fails, limit * _AIM ** (max(misses, 1) ** 2))
    return best


def _next_budget(fits: _Point, fails: _Point | None, aim: float) -> float:
    """Return the estimated error at which the measured one should be ``aim``."""
    if fails is None:
        return fits.estimated * aim / fits.measured if fits.measured else math.inf
    share = (aim - fits.measured) / (fails.measured - fits.measured) if math.isfinite(fails.measured) else 0.5
    return fits.estimated + share * (fails.estimated - fits.estimated)
