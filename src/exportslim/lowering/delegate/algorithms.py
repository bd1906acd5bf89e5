"""Choosing among a delegate's algorithms, so that each byte that the file grows by buys most time."""

import heapq
from collections.abc import Sequence

from exportslim.backends.delegate import Algorithm
from exportslim.report.lowering_facts import GrowthOffer

_OFFERS = 3


def best_within(layers: Sequence[Sequence[Algorithm]], room: float) -> list[Algorithm | None]:
    """Return one of each layer's alternatives, or None, so that they save much and fit the room together.

    This is the greedy method for a multiple-choice knapsack: it always takes the step, from a layer's choice
    so far to a faster one, that saves most for each byte and still fits.
    """
    chosen: list[Algorithm | None] = [None] * len(layers)
    steps: list[tuple[float, int, int]] = []

    def gain(layer: int, algorithm: Algorithm) -> tuple[float, int]:
        held = chosen[layer]
        return algorithm.saving - (held.saving if held else 0), algorithm.growth - (
            held.growth if held else 0
        )

    def offer_next(layer: int) -> None:
        gains = enumerate(gain(layer, algorithm) for algorithm in layers[layer])
        if found := [
            (-saved / max(size, 1), layer, at) for at, (saved, size) in gains if saved > 0 and size <= room
        ]:
            heapq.heappush(steps, min(found))

    for layer in range(len(layers)):
        offer_next(layer)
    while steps:
        _, layer, at = heapq.heappop(steps)
        if (size := gain(layer, layers[layer][at])[1]) <= room:
            chosen[layer], room = layers[layer][at], room - size
        offer_next(layer)
    return chosen


def offers_beyond(
    layers: Sequence[Sequence[Algorithm]], chosen: Sequence[Algorithm | None], spent: int
) -> tuple[GrowthOffer, ...]:
    """Return what a few larger budgets would buy. The last has room for the fastest algorithm everywhere."""
    growth, saving = _totals(chosen)
    most, _ = _totals([max(alternatives, key=lambda each: each.saving) for alternatives in layers])
    rooms = [growth + (most - growth) // 2**halvings for halvings in reversed(range(_OFFERS))]
    found = dict(_totals(best_within(layers, room)) for room in rooms)
    return tuple(
        GrowthOffer(spent + needed, (saved - saving) / (1 - saving))
        for needed, saved in found.items()
        if saved > saving
    )


def _totals(chosen: Sequence[Algorithm | None]) -> tuple[int, float]:
    return sum(each.growth for each in chosen if each), sum(each.saving for each in chosen if each)
