"""Emitting attention tile by tile.

The scores of a tile keep one shape from product to product, since a delegate may not be able to reshape a
tensor whose numbers of queries and of keys are both dynamic.
"""

import itertools
import math

import torch
from torch.fx import Node

from exportslim.analysis.attention import Attention, Matrices, Step
from exportslim.graph import sizes
from exportslim.graph.dialect import Dialect
from exportslim.graph.nodes import arguments, dtype_of, name_of, rank_of, shape_of
from exportslim.graph.spans import Box, Span, shape_of_box
from exportslim.lowering.attention.bounds import HIDDEN, Bounds
from exportslim.lowering.attention.narrowing import SharingBuilder, with_operands
from exportslim.lowering.attention.operands import (
    before_transpose,
    lies_in_state,
    on_factors,
    others_of,
    upright,
)
from exportslim.lowering.attention.tiling import Tiling
from exportslim.lowering.sizes.windows import sliced

aten = torch.ops.aten

_MOST_COPIES = 25  # of a mask, to join by concatenation, which needs no reshape
_LARGEST_BLOCK = 512 << 10  # bytes of a constant mask that may be stored for a tile


def in_tiles(attention: Attention, tiling: Tiling, bounds: Bounds) -> Node:
    """Return a node that computes what ``attention.mix`` does."""
    builder = SharingBuilder(bounds.builder.editor, attention.mix.node)

    def tile(box: Box) -> Node:
        return _Tile(attention, bounds, builder, box, tiling.keys_of(box)).result()

    def joined(box: Box) -> Node:
        if len(box) == len(tiling.splits):
            return builder.reshape(tile(box), [*shape_of_box(box), attention.mix.shape[-1]])
        return builder.cat([joined((*box, span)) for span in tiling.splits[len(box)]], len(box))

    heads, rows = tiling.splits[: attention.stacked], tiling.splits[attention.stacked :]
    if all(sizes.is_one(x.count) for spans in heads for x in spans) and all(len(x) == 1 for x in rows):
        # Each tile is one whole matrix, so they follow each other as they are.
        mixed = builder.cat([tile(box) for box in itertools.product(*tiling.splits)], 0)
    else:
        mixed = joined(())
    mixed = builder.reshape(mixed, attention.mix.shape)
    return builder.transpose(mixed) if attention.mix.is_transposed else mixed


class _Tile:
    def __init__(self, attention: Attention, bounds: Bounds, builder: SharingBuilder, box: Box, keys: Span):
        self._attention, self._box, self._keys = attention, box, keys
        self._builder, self._shared, self._ranges = builder, bounds.builder, bounds.ranges
        self._stack = [axis for axis in range(attention.stacked) if not sizes.is_one(box[axis].count)]

    def result(self) -> Node:
        attention, builder = self._attention, self._builder
        queries = upright(builder, attention.queries)
        queries = on_factors(builder, queries, attention.product.shape[:-1], attention.factors)
        queries = self._as_matrices(builder, _cropped(builder, queries, self._box))
        x = self._product(queries, self._part_of(attention.keys).transposed())
        for step in attention.before:
            x = self._step(step, x)
        x = builder.rebuild(attention.softmax, {"self": x, "dim": -1})
        for step in attention.after:
            x = self._step(step, x)
        return self._product(x, self._part_of(attention.values))

    def _as_matrices(self, builder: SharingBuilder, x: Node) -> Node:
        """Merge the factors that count rows. An operand that is the same for all rows keeps just one."""
        shape, stacked = shape_of(x), self._attention.stacked
        stack, own, full = (
            [shape[axis] for axis in self._stack],
            shape[stacked:-1],
            shape_of_box(self._box[stacked:]),
        )
        repeated = len(list(itertools.takewhile(sizes.is_one, own)))
        copies = sizes.product(full[:repeated]) if repeated < len(own) else 1
        if (
            sizes.same_shape(own[repeated:], full[repeated:])
            and sizes.is_static(copies)
            and copies <= _MOST_COPIES
        ):
            return builder.cat([builder.reshape(x, [*stack, sizes.product(own), shape[-1]])] * copies, -2)
        x = builder.expand(x, [*shape[:stacked], *full, shape[-1]])
        return builder.reshape(x, [*stack, sizes.product(full), shape[-1]])

    def _part_of(self, whole: Matrices) -> Matrices:
        """Return the tile's keys or values."""
        attention, builder, keys = self._attention, self._builder, self._keys
        whole, heads = before_transpose(builder, whole), self._box[: attention.stacked]
        x = on_factors(builder, whole.node, attention.product.shape[:-2], attention.factors[: len(heads)], 2)
        axis, is_static = (
            rank_of(x) - (1 if whole.is_transposed else 2),
            sizes.is_static(keys.start, keys.count),
        )
        if lies_in_state(builder.editor, x) and not (whole.is_transposed or self._stack or is_static):
            return Matrices(self._block_of(x))
        if is_static:
            x = builder.slice(_cropped(builder, x, heads), axis, keys)
        else:
            x = _cropped(builder, builder.narrowed(x, axis, keys), heads)
        shape = [*(shape_of(x)[dim] for dim in self._stack), *shape_of(x)[-2:]]
        return Matrices(builder.reshape(x, shape), whole.is_transposed)

    def _block_of(self, cache: Node) -> Node:
        """Return one head's rows as a slice of the first axis, which memory planning makes a view."""
        (*stack, length, depth), head = shape_of(cache), 0
        for size, span in zip(stack, self._box, strict=False):
            head = head * size + span.start % size
        rows = self._builder.reshape(cache, [sizes.product([*stack, length]), depth])
        return sliced(self._builder, rows, 0, Span(head * length + self._keys.start, self._keys.count))

    def _product(self, a: Node, right: Matrices) -> Node:
        builder, b, is_transposed = self._builder, right.node, right.is_transposed
        if builder.editor.dialect is not Dialect.EDGE or rank_of(a) == 2:
            operator = aten.mm.default if rank_of(a) == 2 else aten.matmul.default
            return builder.call(operator, a, builder.transpose(b) if is_transposed else b)
        stack = [self._box[axis].count for axis in self._stack]
        a, b = (
            builder.reshape(
                builder.expand(x, [*stack, *shape_of(x)[-2:]]), [sizes.product(stack), *shape_of(x)[-2:]]
            )
            for x in (a, b)
        )
        product = builder.call(aten.bmm.default, a, builder.transpose(b) if is_transposed else b)
        return builder.reshape(product, [*stack, *shape_of(product)[-2:]])

    def _step(self, step: Step, x: Node) -> Node:
        stacked = self._attention.stacked
        rows = others_of(
            self._shared, self._attention, step, dict(enumerate([*self._box[stacked:], self._keys], stacked))
        )
        others = {old: _cropped(self._shared, new, self._box[:stacked]) for old, new in rows.items()}
        if (fill := self._fill_of(step)) is None:
            operands = {old: self._mask(new) for old, new in others.items()}
            return with_operands(self._builder, step.node, {step.scores: x, **operands})
        test, fills_if, value = fill

        def either(filled: float, kept: float) -> Node:
            choices = [self._shared.scalar(each, like=x) for each in (filled, kept)]
            return self._mask(
                self._shared.call(aten.where.self, others[test], *choices[:: 1 if fills_if else -1])
            )

        if value > -math.inf:
            x = self._builder.call(aten.mul.Tensor, x, either(0, 1))
        return self._builder.call(aten.add.Tensor, x, either(value, 0))

    def _fill_of(self, step: Step) -> tuple[Node, bool, float] | None:
        """Return the test, its outcome and the penalty of a choice that arithmetic can make.

        A choice would leave the delegate, and every tile's scores with it.
        """
        args, before = arguments(step.node), self._attention.before
        if name_of(step.node) == "masked_fill" and args["self"] is step.scores:
            test, fills_if, fill = args["mask"], True, args["value"]
        elif name_of(step.node) == "where" and len(args) == 3:
            fills_if = args["other"] is step.scores
            test, fill = args["condition"], args["self" if fills_if else "other"]
        else:
            return None
        if step not in before or test is step.scores or fill is step.scores:
            return None
        low, high = self._interval(fill)
        if low != high or high > HIDDEN or dtype_of(step.scores) != dtype_of(step.node):
            return None
        earlier = [x for each in before[: before.index(step)] for x in each.node.args if x is not each.scores]
        reach = sum(max(map(abs, self._interval(x))) for x in earlier)
        return (
            (test, fills_if, low)
            if low == -math.inf or reach <= torch.finfo(dtype_of(step.node)).max
            else None
        )

    def _interval(self, x: object) -> tuple[float, float]:
        if isinstance(x, Node):
            return self._ranges.interval(x) or (-math.inf, math.inf)
        return (x, x) if isinstance(x, int | float) else (0, 0)

    def _mask(self, x: Node) -> Node:
        """Return an operand as matrices. A constant one is stored without its leading columns of zeros."""
        x = self._as_matrices(self._shared, x)
        if not self._ranges.is_known(x) or not dtype_of(x).is_floating_point:
            return x
        values = self._ranges.value(x)
        zeros = int((values != 0).reshape(-1, values.shape[-1]).any(0).byte().argmax())
        if (block := values[..., zeros:]).nbytes > _LARGEST_BLOCK:
            return x
        stored = self._builder.constant(block)
        return self._builder.call(aten.constant_pad_nd.default, stored, [zeros, 0]) if zeros else stored


def _cropped(builder: SharingBuilder, x: Node, box: Box) -> Node:
    """Return a box of the leading axes, along which the tensor may broadcast."""
    for axis, span in enumerate(box):
        x = x if sizes.is_one(shape_of(x)[axis]) else builder.slice(x, axis, span)
    return x
