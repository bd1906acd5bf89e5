"""Declarations of means, sums, extremes and softmax."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.fx import Node

from exportslim.backends.xnnpack.emitter import FLOATS, Emitter, can_reshape, declares, require
from exportslim.backends.xnnpack.operators.convolutions import Window
from exportslim.backends.xnnpack.rewrites.norms import is_statistic_of_a_norm
from exportslim.backends.xnnpack.subgraph import Value, is_short_sum
from exportslim.backends.xnnpack.weights import Weight
from exportslim.graph import sizes
from exportslim.graph.nodes import arguments, dtype_of, name_of, shape_of, source_of, tensors_of
from exportslim.ops.elementwise import named_axes

_KEEP_DIMS = 0x40
_LANES = 16  # of the widest vectors


@declares("softmax", "_softmax")
def softmax(g: Emitter, node: Node) -> Value:
    x = g.read(source_of(node))
    require(x.shape, "it has no axes")
    dim = arguments(node)["dim"] % len(x.shape)
    # In float16, Arm flushes the small probabilities to zero, and a long row loses most of its mass.
    return _on_last_axis(g, x, dim, lambda rows: g.in_float32(rows, lambda x: g.unary("Softmax", x)))


@declares("mean", "sum")
def reduction(g: Emitter, node: Node) -> Value:
    x, axes = g.read(source_of(node)), sorted(named_axes(node))
    require(x.shape and axes, "it has no axes")
    require(dtype_of(node) == dtype_of(source_of(node)), "its result has another dtype than its operand")
    guards_nan = g.processors.products_drop_nan and not is_statistic_of_a_norm(node)

    def reduced(x: Value) -> Value:
        for start, stop in _runs(axes):
            x = (_mean if name_of(node) == "mean" else _sum)(g, x, start, stop, guards_nan)
        return x

    return g.reshape(g.in_float32(x, reduced), shape_of(node))


@declares("amax", "amin", "max", "min")
def extreme(g: Emitter, node: Node) -> Value:
    require("other" not in arguments(node), "it compares two tensors")
    x, axes = g.read(source_of(node)), sorted(named_axes(node))
    require(x.shape and x.dtype in FLOATS, "it has no axes, or is quantized")
    require(
        sizes.is_static(*(x.shape[dim] for dim in axes)), "its axis has a size that is known only at run time"
    )
    require(all(sizes.at_most(1, size) for size in x.shape), "its operand may be empty")

    def signed(x: Value) -> Value:
        return x if "max" in name_of(node) else g.binary("Multiply", x, -1)

    def reduced(x: Value) -> Value:
        result = signed(x)
        for start, stop in _runs(axes):
            result = _largest(g, result, start, stop)
        if not g.processors.comparisons_drop_nan:
            return signed(result)
        # This mean is NaN where an element is, and the last clamp makes any other number a one.
        factor = g.clamp(x, -1, 1)
        for start, stop in _runs(axes):
            factor = _mean(g, factor, start, stop, g.processors.products_drop_nan)
        return g.binary("Multiply", signed(result), g.clamp(factor, 1, 1))

    return g.reshape(g.keeping_nan(x, reduced), list(map(sizes.simplified, tensors_of(node)[0].shape)))


def _runs(axes: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield the start and the stop of each run of neighbouring axes."""
    for _, placed in itertools.groupby(enumerate(axes), lambda item: item[1] - item[0]):
        run = [dim for _, dim in placed]
        yield run[0], run[-1] + 1


def _largest(g: Emitter, x: Value, start: int, stop: int) -> Value:
    """Take the maximum over neighbouring axes, and keep them."""
    if not sizes.is_static(*x.shape):  # A pooling would need one dynamic size at most, and a batch of images.
        for dim in range(start, stop):
            x = _largest_by_halves(g, x, dim)
        return x
    kept = [1 if start <= dim < stop else size for dim, size in enumerate(x.shape)]
    outer, length, inner = (
        math.prod(part) for part in (x.shape[:start], x.shape[start:stop], x.shape[stop:])
    )
    # The kernel is vectorized across channels, so a long row is first folded into lines that fill them.
    width = max(n for n in range(1, max(_LANES // inner, 1) + 1) if length % n == 0)
    for taps, channels in ((length // width, width * inner), (width, inner)):
        if taps > 1:
            window = Window([taps, 1], [taps, 1], [1, 1], [0, 0], [0, 0]).of_pooling()
            x = g.emit(
                "MaxPooling2d", [g.reshape(x, [outer, taps, 1, channels])], [outer, 1, 1, channels], **window
            )
    return g.reshape(x, kept)


def _largest_by_halves(g: Emitter, x: Value, dim: int) -> Value:
    """The halves of an odd length share their middle element."""
    while (length := x.shape[dim]) > 1:
        half = (length + 1) // 2
        x = g.binary("Maximum", g.narrow(x, dim, 0, half), g.narrow(x, dim, length - half, half))
    return x


def _mean(g: Emitter, x: Value, start: int, stop: int, guards_nan: bool) -> Value:
    """Average neighbouring axes, and keep them. XNNPACK's one reduction takes the two before the last."""
    kept = [1 if start <= dim < stop else size for dim, size in enumerate(x.shape)]
    if sizes.same_shape(kept, x.shape):
        return x
    outer, length, inner = (
        sizes.product(part) for part in (x.shape[:start], x.shape[start:stop], x.shape[stop:])
    )
    # That reduction is vectorized across the last axis, so along it a product is several times faster.
    rows = [*x.shape[:start], length]
    if sizes.is_one(inner) and x.dtype in FLOATS and is_short_sum(length) and can_reshape(rows):
        return g.reshape(_sum_of_rows(g, g.reshape(x, rows), 1 / sizes.hint(length), guards_nan), kept)
    if (start, stop) == (len(kept) - 3, len(kept) - 1):
        return g.arithmetic("GlobalAvgPooling2d", [x], kept, flags=_KEEP_DIMS)
    if can_reshape([outer, length, inner]) and can_reshape(kept):
        return g.reshape(_mean(g, g.reshape(x, [outer, length, 1, inner]), 1, 3, guards_nan), kept)
    return g.binary("Div", _sum(g, x, start, stop, guards_nan), length)


def _sum(g: Emitter, x: Value, start: int, stop: int, guards_nan: bool) -> Value:
    """Sum by products with ones, since a scaled mean would not count whole numbers exactly."""
    require(x.dtype in FLOATS, "XNNPACK sums no quantized tensor")
    for dim in reversed(range(start, stop)):
        if not sizes.is_one(x.shape[dim]):
            x = _on_last_axis(g, x, dim, lambda rows: _sum_of_rows(g, rows, 1.0, guards_nan))
    return x


def _sum_of_rows(g: Emitter, rows: Value, factor: float, guards_nan: bool) -> Value:
    *batch, length = rows.shape
    require(sizes.is_static(length), "it sums an axis whose size is known only at run time")
    require(is_short_sum(length), "its axis is too long to sum in order")

    def product(*factors: float) -> Value:
        filter_ = Weight(torch.tensor(factors)[:, None].expand(-1, length)).as_floats(rows.dtype)
        return g.arithmetic("FullyConnected", [rows, filter_], [*batch, len(factors)])

    if not guards_nan:
        return product(factor)
    # A NaN makes both halves minus infinity, whose difference is NaN again. The second column is free.
    halves = product(factor / 2, -factor / 2)
    return g.binary("Subtract", *(g.narrow(halves, len(batch), column, 1) for column in (0, 1)))


def _on_last_axis(g: Emitter, x: Value, dim: int, compute: Callable[[Value], Value]) -> Value:
    order = [*(other for other in range(len(x.shape)) if other != dim), dim]
    return g.transpose(compute(g.transpose(x, order)), [order.index(axis) for axis in range(len(order))])
