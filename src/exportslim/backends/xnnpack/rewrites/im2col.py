"""A channels-last convolution as one matrix product, on a copy of each window.

    conv(x, w)    ->    linear(cat([x[:, i:, j:] for each tap], -1), w.permute(0, 2, 3, 1).flatten(1))

XNNPACK's convolution finds its pixels through a table of pointers. With AVX2, that kernel has half the rate
of the plain one, which pays for the copies.
"""

import torch
from torch.fx import Node

from exportslim.graph import sizes
from exportslim.graph.builder import Builder
from exportslim.graph.nodes import arguments, shape_of
from exportslim.graph.spans import Span
from exportslim.ops.windows import per_axis

aten = torch.ops.aten


def can_copy_windows(convolution: Node) -> bool:
    args = arguments(convolution)
    return args["groups"] == 1 and sizes.is_static(*shape_of(args["input"])[1:])


def on_copied_windows(builder: Builder, convolution: Node) -> Node:
    args = arguments(convolution)
    stride, (above, beside), dilation = (
        per_axis(args[name], 2) for name in ("stride", "padding", "dilation")
    )
    x, weight = args["input"], builder.permute(args["weight"], [0, 2, 3, 1])
    (_, height, width, _), (_, rows, columns, _) = shape_of(x), shape_of(weight)
    below, beyond = above + -(height + 2 * above) % stride[0], beside + -(width + 2 * beside) % stride[1]
    if above or beside or below or beyond:  # Whole strides make each slice a single pass.
        x = builder.call(aten.constant_pad_nd.default, x, [0, 0, beside, beyond, above, below], 0.0)
    _, down, across, _ = shape_of(convolution)
    if dilation[1] == 1:
        x = _along_rows(builder, x, columns, across, stride[1])
    else:
        x = _taps_joined(builder, x, 2, columns, Span(0, across, stride[1]), dilation[1])
    x = _taps_joined(builder, x, 1, rows, Span(0, down, stride[0]), dilation[0])
    matrix = builder.reshape(weight, [shape_of(weight)[0], shape_of(x)[3]])
    return builder.call(aten.linear.default, x, matrix, args["bias"])


def _taps_joined(builder: Builder, x: Node, dim: int, taps: int, first: Span, gap: int) -> Node:
    return builder.cat(
        [builder.slice(x, dim, Span(tap * gap, first.count, first.step)) for tap in range(taps)], 3
    )


def _along_rows(builder: Builder, x: Node, taps: int, count: int, step: int) -> Node:
    """Join neighbouring taps a stride at a time, since those lie side by side already."""
    batch, height, width, channels = shape_of(x)
    strides = builder.reshape(x, [batch, height, width // step, step * channels])
    boxes = [
        (Span(0, batch), Span(0, height), Span(tap // step, count), Span(0, min(step, taps - tap) * channels))
        for tap in range(0, taps, step)
    ]
    return builder.cat([builder.crop(strides, box) for box in boxes], 3)
