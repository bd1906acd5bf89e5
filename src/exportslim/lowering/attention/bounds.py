"""From a mask to the span of keys outside which no query of it gives any weight."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node

from exportslim.analysis.axes import operand_axes
from exportslim.analysis.intervals import Interval
from exportslim.analysis.ranges import Bound, Crossing, Edge, Range, Ranges
from exportslim.graph import sizes
from exportslim.graph.nodes import dtype_of, is_tensor, rank_of, shape_of
from exportslim.graph.spans import Span
from exportslim.lowering.attention.narrowing import SharingBuilder
from exportslim.lowering.sizes.windows import size_from

aten = torch.ops.aten

# A key with this bias has no weight beside one with half of it, if their scores are within 1e8 of zero.
HIDDEN = -1e9
FEWEST_KEYS = 64  # to be worth a bound
KERNELS = tuple(
    f"aten::{name}"
    for name in (
        *("narrow_copy.out", "amax.out", "amin.out", "maximum.out", "minimum.out", "clamp.out"),
        *("add.out", "sub.out", "gt.Scalar_out", "le.Scalar_out", "where.self_out"),
    )
)
_SHORTEST = 2  # torch asks of many a size whether it is one

Position = int | Node  # a node holds one int64


class Bounds:
    """Emits the ends of ranges, once for all the layers that share a mask.

    Args:
        can_compute: Whether the runtime has the ``KERNELS`` for a bound that depends on data.
    """

    def __init__(self, builder: SharingBuilder, ranges: Ranges, can_compute: bool):
        self.builder, self.ranges, self.can_compute = builder, ranges, can_compute
        self._size = functools.cache(functools.partial(size_from, builder))

    def of_keys(self, bias: Node, at_run_time: bool, may_scan: bool) -> Span:
        """Return the keys that matter, given what a mask makes of scores of zero.

        A finite penalty hides a key only beside one that is visible. A row with none spreads its weight over
        every key, and so then does the span.

        Args:
            at_run_time: Whether the span may depend on data.
            may_scan: Whether to look at the mask's values as the program runs, if nothing can be proved.
        """
        axis, length = rank_of(bias) - 1, shape_of(bias)[-1]
        at_run_time = at_run_time and self.can_compute
        proved = self.ranges.outside_of(bias, axis, Interval(-math.inf, HIDDEN))
        proved = proved if at_run_time else proved.static_part
        if self.ranges.is_known(bias):
            span = self.span(proved, length)
            seen = self.ranges.value(bias).narrow(axis, span.start, span.count).amax(axis) > HIDDEN / 2
            return span if seen.all() else Span(0, length)
        if proved == Range():
            can_hide = (interval := self.ranges.interval(bias)) is None or interval.low <= HIDDEN
            if at_run_time and may_scan and can_hide:
                return self._unless_a_row_is_hidden(bias, 0, self._scanned_stop(bias), length)
            return Span(0, length)
        certain = self.ranges.outside_of(bias, axis, Interval(-math.inf, -math.inf))
        if certain == proved or not at_run_time:
            return self.span(certain if at_run_time else certain.static_part, length)
        start, stop = self._ends(proved, length)
        within = self.builder.narrowed(bias, axis, self._between(start, stop, length))
        return self._unless_a_row_is_hidden(within, start, stop, length)

    def span(self, where: Range, length: int) -> Span:
        return self._between(*self._ends(where, length), length)

    def _unless_a_row_is_hidden(self, bias: Node, start: Position, stop: Position, length: int) -> Span:
        call = self.builder.call
        dimmest = self._over_all(aten.amin.default, call(aten.amax.default, bias, [rank_of(bias) - 1], True))
        all_see = call(aten.gt.Scalar, dimmest, HIDDEN / 2)
        start, stop = (
            widest if end == widest else call(aten.where.self, all_see, *map(self._tensor, (end, widest)))
            for end, widest in ((start, 0), (stop, length))
        )
        return self._between(start, stop, length)

    def _scanned_stop(self, bias: Node) -> Node:
        call, (*rows, length) = self.builder.call, shape_of(bias)
        brightest = self.builder.reshape(bias, [sizes.product(rows), length])
        if not all(map(sizes.is_one, rows)):
            brightest = call(aten.amax.default, brightest, [0], True)
        stops = self.builder.constant(torch.arange(1, length + 1).clamp(min=_SHORTEST))
        stops = call(aten.where.self, call(aten.le.Scalar, brightest, HIDDEN), self._tensor(_SHORTEST), stops)
        return self._over_all(aten.amax.default, stops)

    def _ends(self, where: Range, length: int) -> tuple[Position, Position]:
        """Return ends that lie within the axis, and hold the range and a few positions at least."""
        start = self._position(where.start, self._largest, self._least, aten.amin.default, length, 0)
        start = self._least([self._largest([start, 0]), length - _SHORTEST])
        stop = self._position(where.stop, self._least, self._largest, aten.amax.default, length, length)
        if stop != length:
            stop = self._least([self._largest([stop, self._plus(start, _SHORTEST)]), length])
        return start, stop

    def _between(self, start: Position, stop: Position, length: int) -> Span:
        if isinstance(start, int) and isinstance(stop, int):
            return Span(start, stop - start)
        if isinstance(start, int):
            return Span(start, self._size(self._plus(stop, -start), _SHORTEST, length))
        count = self.builder.call(aten.sub.Tensor, self._tensor(stop), start)
        return Span(self._size(start, 0, length - _SHORTEST), self._size(count, _SHORTEST, length))

    def _position(
        self,
        bound: Bound,
        tightest: Callable[[Iterable[Position]], Position],
        loosest: Callable[[Iterable[Position]], Position],
        over_rows: Any,
        length: int,
        default: int,
    ) -> Position:
        def of_edge(edge: Edge) -> Position:
            if isinstance(edge, int):
                return edge
            crossing = self._over_all(over_rows, self._crossing(edge))
            return self._plus(self.builder.call(aten.clamp.default, crossing, -1, length), edge.shift)

        # In a fixed order, so that the same program gives the same file.
        members = sorted((sorted(member, key=repr) for member in bound), key=repr)
        return tightest([loosest(map(of_edge, member)) for member in members] or [default])

    def _crossing(self, edge: Crossing) -> Node:
        axes = operand_axes(edge.comparison, edge.axis) or {}

        def at_zero(term: Any) -> Node:
            if not is_tensor(term):
                return self._tensor(term) if isinstance(term, int) else self._filled(term)
            first = self.builder.narrowed(term, axes[term], Span(0, 1)) if term in axes else term
            return first if dtype_of(first) == torch.int64 else self.builder.cast(first, torch.int64)

        return self.builder.call(aten.sub.Tensor, *map(at_zero, edge.terms))

    def _over_all(self, reduction: Any, x: Node) -> Node:
        flat = self.builder.reshape(x, [sizes.product(shape_of(x))])
        return flat if sizes.is_one(shape_of(flat)[0]) else self.builder.call(reduction, flat, [0], True)

    def _least(self, positions: Iterable[Position]) -> Position:
        return self._folded(min, aten.minimum.default, positions)

    def _largest(self, positions: Iterable[Position]) -> Position:
        return self._folded(max, aten.maximum.default, positions)

    def _folded(self, on_numbers: Any, on_tensors: Any, positions: Iterable[Position]) -> Position:
        def combined(a: Position, b: Position) -> Position:
            if isinstance(a, int) and isinstance(b, int):
                return on_numbers(a, b)
            return self.builder.call(on_tensors, self._tensor(a), self._tensor(b))

        return functools.reduce(combined, positions)

    def _plus(self, position: Position, amount: int) -> Any:
        if isinstance(position, int):
            return position + amount
        return self.builder.call(aten.add.Tensor, position, self._tensor(amount)) if amount else position

    def _tensor(self, position: Position) -> Node:
        return self.builder.constant(torch.tensor([position])) if isinstance(position, int) else position

    def _filled(self, size: Node) -> Node:
        return self.builder.call(aten.full.default, [1], size, dtype=torch.int64)
