"""Convolutions in the shapes that XNNPACK has fast kernels for.

    conv1d(x)              ->    conv2d(x[..., None])[..., 0]
    depthwise(x, 7 x 7)    ->    the sum of three dilated ones, on rows (1, 3, 5), (2, 4) and (0, 6)

The backend lifts a one-dimensional convolution by itself, but transposes around each. Lifted here, the
views between two cancel, and a stack of them keeps one layout. A depthwise kernel with more taps than
the backend's largest runs as a general convolution, many times slower.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from exportslim.backends.xnnpack.rewrites.forms import apply_forms, computes_floats
from exportslim.backends.xnnpack.subgraph import MOST_DEPTHWISE_TAPS
from exportslim.driver.context import Context
from exportslim.graph.builder import Builder
from exportslim.graph.nodes import arguments, name_of, rank_of, shape_of
from exportslim.graph.spans import Span
from exportslim.ops.windows import per_axis

aten = torch.ops.aten

_Taps = tuple[range, ...]  # along each axis of a kernel


def rewrite_convolutions(context: Context) -> None:
    apply_forms(context, {"convolution": _lifted}, "lifted a {} to two dimensions")
    apply_forms(context, {"convolution": _in_pieces}, "split a large depthwise {}")


def split_large_depthwise(context: Context) -> None:
    apply_forms(context, {"convolution": _in_pieces}, "split a large depthwise {}", computes_floats)


def _may_change(context: Context, node: Node) -> bool:
    args = arguments(node)
    is_constant = context.editor.constant(args["weight"]) is not None
    return is_constant and not args["transposed"] and context.has_room_to_change(args["weight"])


def _lifted(context: Context, builder: Builder, node: Node) -> Node | None:
    args = arguments(node)
    is_fused = any("batch_norm" in name_of(user) for user in node.users)
    if rank_of(node) != 3 or rank_of(args["weight"]) != 3 or is_fused or not _may_change(context, node):
        return None
    column = builder.reshape(args["input"], [*shape_of(args["input"]), 1])
    return builder.reshape(
        builder.rebuild(node, {"input": column, **on_a_column(builder, node)}), shape_of(node)
    )


def on_a_column(builder: Builder, convolution: Node) -> dict[str, Any]:
    """Return the weight and the window of a 1-D convolution, for an image that is one column wide.

    A single row would be slower, since there XNNPACK does not block a large filter for the cache.
    """
    args, neutral = arguments(convolution), {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
    window = {name: [*per_axis(args[name], 1), amount] for name, amount in neutral.items()}
    return {"weight": builder.reshape(args["weight"], [*shape_of(args["weight"]), 1]), **window}


def _in_pieces(context: Context, builder: Builder, node: Node) -> Node | None:
    args = arguments(node)
    if rank_of(node) > 4 or rank_of(args["weight"]) != rank_of(node) or not _may_change(context, node):
        return None
    _, depth, *kernel = shape_of(args["weight"])
    if depth != 1 or args["groups"] == 1 or math.prod(kernel) <= MOST_DEPTHWISE_TAPS:
        return None
    taps = _pieces(tuple(map(range, kernel)))
    parts = [_piece(builder, node, piece, None if i else args["bias"]) for i, piece in enumerate(taps)]
    return functools.reduce(functools.partial(builder.call, aten.add.Tensor), parts)


def _pieces(taps: _Taps) -> list[_Taps]:
    """As few as can be. Each lies evenly about the kernel's centre, so that its padding is even too."""

    @functools.cache
    def fewest(taps: _Taps) -> list[_Taps]:
        if math.prod(map(len, taps)) <= MOST_DEPTHWISE_TAPS:
            return [taps]
        return min((fewest(a) + fewest(b) for a, b in _halvings(taps)), key=len)

    return fewest(taps)


def _halvings(taps: _Taps) -> Iterator[tuple[_Taps, _Taps]]:
    for axis, along in enumerate(taps):
        if len(along) > 2:
            first, second = ((*taps[:axis], half, *taps[axis + 1 :]) for half in _halves(along))
            yield first, second


def _halves(taps: range) -> tuple[range, range]:
    """Every other tap of an odd number, or the ends and the middle of an even one."""
    return (taps[::2], taps[1::2]) if len(taps) % 2 else (taps[:: len(taps) - 1], taps[1:-1])


def _piece(builder: Builder, node: Node, taps: _Taps, bias: Node | None) -> Node:
    args = arguments(node)
    x, weight, paddings, dilations = args["input"], args["weight"], [], []
    given = zip(taps, *(per_axis(args[name], len(taps)) for name in ("padding", "dilation")), strict=True)
    for dim, (along, padding, dilation) in enumerate(given, 2):
        weight = builder.slice(weight, dim, Span(along.start, len(along), along.step))
        unreached = max(along.start * dilation - padding, 0)  # at each end of the input
        x = builder.slice(x, dim, Span(unreached, shape_of(x)[dim] - 2 * unreached))
        paddings.append(padding + unreached - along.start * dilation)
        dilations.append(dilation * along.step)
    changes = {"input": x, "weight": weight, "bias": bias, "padding": paddings, "dilation": dilations}
    return builder.rebuild(node, changes)
