"""Emitting the calls that list the needed positions of one call."""

import functools
from dataclasses import dataclass

import torch
from torch.fx import Node

from exportslim.analysis.attention import Attention
from exportslim.analysis.axes import Factor
from exportslim.graph import sizes
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import dtype_of, rank_of, shape_of, source_of
from exportslim.graph.sizes import Size
from exportslim.graph.spans import Span
from exportslim.lowering.attention.bounds import HIDDEN
from exportslim.lowering.attention.narrowing import SharingBuilder
from exportslim.lowering.attention.operands import bias_of, on_factors
from exportslim.lowering.padding.demand import Demand
from exportslim.lowering.padding.masks import Masks
from exportslim.lowering.padding.reads import Gated, Picked
from exportslim.lowering.sizes.bounds import planned_size
from exportslim.lowering.sizes.windows import size_from, sliced

aten = torch.ops.aten

KERNELS = tuple(
    f"aten::{name}"
    for name in (
        *("add.out", "any.all_out", "constant_pad_nd.out", "cumsum.out", "eq.Scalar_out", "index_put.out"),
        *("index_select.out", "logical_and.out", "logical_or.out", "narrow_copy.out", "ne.Scalar_out"),
        *("relu.out", "scatter.src_out", "sub.out", "sum.IntList_out", "where.self_out"),
    )
)
_FEWEST = 2  # Torch asks of many a size whether it is one, so the first positions are always computed.


@dataclass(frozen=True)
class Selection:
    """The needed ones among ``length`` positions.

    Attributes:
        positions: A vector of ``count`` positions, in order.
        slots: For each position, its place in that vector, or ``count`` if it is skipped.
    """

    length: Size
    count: Size
    positions: Node
    slots: Node


def select_positions(editor: Editor, masks: Masks, demand: Demand) -> Selection:
    """Move the masks to the top of the graph, and list the needed positions just below them."""
    early = demand.before_the_network
    calls = [node for node in editor.module.graph.nodes if node.op != "placeholder"]
    rest = next(node for node in calls if node not in early)
    for node in filter(early.__contains__, calls):
        rest.prepend(node)
    builder = SharingBuilder(editor, rest)
    builder.origin = masks.attentions[0].softmax
    return _Selector(builder, masks, demand).selection()


class _Selector:
    """Its methods return vectors of booleans with an element for each position, unless they say otherwise."""

    def __init__(self, builder: SharingBuilder, masks: Masks, demand: Demand):
        self._builder, self._call, self._masks, self._demand = builder, builder.call, masks, demand
        self._length, self._factors = masks.length, demand.factors

    def selection(self) -> Selection:
        builder, call, length = self._builder, self._call, self._length
        every = self._arange(length)
        parts = [call(aten.lt.Scalar, every, _FEWEST), *map(self._read_by, self._demand.reads)]
        needed = self._either([*parts, *map(self._seen_by, self._masks.attentions)])
        needed = self._either(
            [needed, *(self._has_blind_row(each, needed) for each in self._masks.attentions)]
        )

        ranks = call(aten.cumsum.default, builder.cast(needed, torch.int64), 0)
        total = call(aten.select.int, ranks, 0, -1)
        slots = call(
            aten.where.self, needed, call(aten.sub.Tensor, ranks, builder.scalar(1, like=ranks)), total
        )
        # A skipped position goes to the slot after the last, which exists whenever there is one to skip.
        listed = call(aten.scatter.src, every, 0, slots, every)
        count = size_from(builder, total, _FEWEST, planned_size(length) or 0)
        return Selection(length, count, sliced(builder, listed, 0, Span(0, count)), slots)

    def _seen_by(self, attention: Attention) -> Node:
        bias = self._bias_of(attention)
        return self._anywhere(self._above(bias, HIDDEN), Factor(rank_of(bias) - 1))

    def _has_blind_row(self, attention: Attention, needed: Node) -> Node:
        """Return one boolean: whether a query that counts sees no key, and so spreads its weight over all."""
        builder, call, bias = self._builder, self._call, self._bias_of(attention)
        light = call(aten.sum.dim_IntList, self._above(bias, HIDDEN / 2), [-1], True)
        is_blind = call(aten.eq.Scalar, light, 0)
        if silencer := self._masks.silencer_of(attention):
            divisor = on_factors(builder, silencer, attention.mix.shape[:-1], attention.factors)
            is_blind = call(aten.logical_and.default, is_blind, call(aten.ne.Scalar, divisor, torch.inf))
        rows = Factor(rank_of(attention.mix.node) - (1 if attention.mix.is_transposed else 2))
        if rows in self._factors.get(attention.mix.node, ()) and sizes.same(
            attention.factors[-1], self._length
        ):
            is_blind = call(aten.logical_and.default, is_blind, builder.reshape(needed, [self._length, 1]))
        return call(aten.any.default, is_blind)

    def _read_by(self, read: Gated | Picked) -> Node:
        builder, call = self._builder, self._call
        if isinstance(read, Gated):
            is_open = call(aten.ne.Scalar if read.when else aten.eq.Scalar, read.gate, 0)
            return self._anywhere(builder.cast(is_open, torch.float32), read.factor)
        extent = shape_of(source_of(read.call))[read.factor.dim]
        picks = read.index or builder.rebuild(read.call, {"self": self._arange(extent), "dim": 0})
        picks = builder.reshape(picks, [sizes.product(shape_of(picks))])
        if not sizes.same(extent, self._length):
            picks = call(aten.div.Scalar_mode, picks, read.factor.stride, rounding_mode="floor")
            picks = call(aten.remainder.Scalar, picks, self._length)
        none = call(aten.lt.Scalar, self._arange(self._length), 0)
        return call(aten.index_put.default, none, [picks], builder.constant(torch.tensor(True)))

    def _bias_of(self, attention: Attention) -> Node:
        """Return what the mask makes of scores of zero, with the keys on the last axis."""
        bias = bias_of(self._builder, attention, self._masks.steps[attention.softmax], {})
        return bias if dtype_of(bias) == torch.float32 else self._builder.cast(bias, torch.float32)

    def _above(self, x: Node, level: float) -> Node:
        """Return floats that are zero where ``x`` is at most a level, in arithmetic that a delegate takes."""
        return self._call(
            aten.relu.default, self._call(aten.sub.Tensor, x, self._builder.scalar(level, like=x))
        )

    def _anywhere(self, x: Node, factor: Factor) -> Node:
        """Return where floats that are not negative have an element that is not zero."""
        shape = shape_of(x)
        after = sizes.product([factor.stride, *shape[factor.dim + 1 :]])
        before = sizes.quotient(sizes.product(shape), after * self._length)
        x = self._builder.reshape(x, [before, self._length, after])
        if others := [dim for dim, size in ((0, before), (2, after)) if not sizes.is_one(size)]:
            x = self._call(aten.sum.dim_IntList, x, others, True)
        return self._call(aten.ne.Scalar, self._builder.reshape(x, [self._length]), 0)

    def _either(self, parts: list[Node]) -> Node:
        return functools.reduce(functools.partial(self._call, aten.logical_or.default), dict.fromkeys(parts))

    def _arange(self, length: Size) -> Node:
        if sizes.is_static(length):
            return self._builder.constant(torch.arange(length))
        return self._call(aten.arange.start_step, 0, length, 1, dtype=torch.int64)
