"""Declarations of the operators that only move elements."""

from collections.abc import Sequence

from torch.fx import Node

from exportslim.backends.xnnpack.emitter import Emitter, can_reshape, declares, require, static_numbers
from exportslim.backends.xnnpack.subgraph import Value
from exportslim.graph import sizes
from exportslim.graph.nodes import arguments, dtype_of, rank_of, shape_of, source_of
from exportslim.graph.sizes import Shape
from exportslim.graph.spans import Span
from exportslim.ops.families import CATS, PERMUTES, RESHAPES, SLICES, SPLITS, is_reshape, order_of, slice_of
from exportslim.ops.identities import is_negative_zero

_MOST_JOINED = 5


@declares("clone")
def copy(g: Emitter, node: Node) -> Value:
    """Inside the delegate a tensor is a value. Its boundary gives each result its memory and dim order."""
    return g.read(source_of(node))


@declares(*RESHAPES)
def reshape(g: Emitter, node: Node) -> Value:
    require(is_reshape(node), "it casts bits")
    return g.reshape(g.read(source_of(node)), shape_of(node))


@declares(*PERMUTES)
def permute(g: Emitter, node: Node) -> Value:
    return g.transpose(g.read(source_of(node)), order_of(node))


@declares(*SLICES, *SPLITS)
def slice_(g: Emitter, node: Node) -> Value:
    found = slice_of(node)
    require(found, "its bounds are not known to lie within its operand")
    assert found
    x = g.read(found[0])
    for dim, span in enumerate(found[1]):
        x = g.narrow(x, dim, span.start, span.count) if sizes.is_one(span.step) else _strided(g, x, dim, span)
    return g.reshape(x, shape_of(node))


def _strided(g: Emitter, x: Value, dim: int, span: Span) -> Value:
    """One column of the axis, laid out in rows of one step each."""
    before, extent, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
    require(
        sizes.is_static(extent, span.start, span.count, span.step),
        "XNNPACK slices only between static bounds",
    )
    steps = [sizes.product(before), extent // span.step, span.step, sizes.product(after)]
    if extent % span.step == 0 and can_reshape(steps):
        first, phase = divmod(span.start, span.step)  # The two slices become one pass.
        column = g.narrow(g.narrow(g.reshape(x, steps), 1, first, span.count), 2, phase, 1)
        return g.reshape(column, [*before, span.count, *after])
    length = span.count * span.step
    if length > extent:
        x = g.pad(x, [0] * len(x.shape), [length - extent if d == dim else 0 for d in range(len(x.shape))], 0)
    start = min(span.start, x.shape[dim] - length)
    rows = [sizes.product([*before, span.count]), span.step, sizes.product(after)]
    column = g.narrow(g.reshape(g.narrow(x, dim, start, length), rows), 1, span.start - start, 1)
    return g.reshape(column, [*before, span.count, *after])


@declares(*CATS)
def cat(g: Emitter, node: Node) -> Value:
    parts = arguments(node)["tensors"]
    require(all(dtype_of(x) == dtype_of(node) for x in parts), "its operands differ in dtype")
    return joined(g, [g.read(x) for x in parts], arguments(node)["dim"] % rank_of(node))


def joined(g: Emitter, parts: Sequence[Value], dim: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    if len(parts) > _MOST_JOINED:
        groups = [parts[start : start + _MOST_JOINED] for start in range(0, len(parts), _MOST_JOINED)]
        return joined(g, [joined(g, group, dim) for group in groups], dim)
    shape = list(parts[0].shape)
    shape[dim] = sizes.simplified(sum(part.shape[dim] for part in parts))
    return g.emit(f"Concatenate{len(parts)}", parts, shape, axis=dim)


@declares("roll")
def roll(g: Emitter, node: Node) -> Value:
    source, shifts, dims = arguments(node).values()
    x = g.read(source)
    x = x if dims else g.reshape(x, [sizes.product(x.shape)])
    require(x.shape, "it has no axes")
    for shift, axis in zip(shifts, dims or [0], strict=True):
        dim, size = axis % len(x.shape), x.shape[axis]
        static_numbers([shift, size], "a shift or its axis's size")
        if start := -shift % size:
            x = joined(g, [g.narrow(x, dim, start, size - start), g.narrow(x, dim, 0, start)], dim)
    return g.reshape(x, shape_of(node))


@declares("repeat")
def repeat(g: Emitter, node: Node) -> Value:
    x, counts = g.read(source_of(node)), arguments(node)["repeats"]
    static_numbers(counts, "the number of repeats")
    require(min(counts, default=1) > 0, "a tensor is empty")
    x = g.reshape(x, [*[1] * (len(counts) - len(x.shape)), *x.shape])
    for dim, count in reversed(list(enumerate(counts))):
        if sizes.is_one(x.shape[dim]):
            x = expanded(g, x, [*x.shape[:dim], count, *x.shape[dim + 1 :]])
        else:
            require(count <= _MOST_JOINED**2, "it repeats too often to be a concatenation")
            x = joined(g, [x] * count, dim)
    return x


@declares("expand")
def expand(g: Emitter, node: Node) -> Value:
    return expanded(g, g.read(source_of(node)), shape_of(node))


def expanded(g: Emitter, x: Value, shape: Shape) -> Value:
    """XNNPACK has no expand, but a product with ones broadcasts."""
    if sizes.same_shape(x.shape, shape):
        return x
    aligned = [1] * (len(shape) - len(x.shape)) + list(x.shape)
    ones = [1 if sizes.same(old, new) else new for old, new in zip(aligned, shape, strict=True)]
    require(sizes.is_static(*ones), "it repeats a number of times that is known only at run time")
    return g.binary("Multiply", x, g.literal(1, x, ones))


@declares("constant_pad_nd")
def pad(g: Emitter, node: Node) -> Value:
    _, amounts, value = arguments(node).values()
    static_numbers([*amounts, value], "the padding")
    require(not is_negative_zero(value), "it pads with -0.0, which the file holds as 0.0")
    x = g.read(source_of(node))
    amounts = [*amounts, *[0] * (2 * len(x.shape) - len(amounts))]  # the last axis comes first
    before, after = amounts[-2::-2], amounts[::-2]
    x = g.pad(x, [max(amount, 0) for amount in before], [max(amount, 0) for amount in after], value)
    for dim, (first, size) in enumerate(zip(before, shape_of(node), strict=True)):
        x = g.narrow(x, dim, max(-first, 0), size)
    return x
