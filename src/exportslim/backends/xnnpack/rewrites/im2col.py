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
    if above or beside:
        x = builder.call(aten.constant_pad_nd.default, x, [0, 0, beside, beside, above, above], 0.0)
    for dim in (2, 1):
        count, step, gap = shape_of(convolution)[dim], stride[dim - 1], dilation[dim - 1]
        taps = [builder.slice(x, dim, Span(tap * gap, count, step)) for tap in range(shape_of(weight)[dim])]
        x = builder.cat(taps, 3)
    matrix = builder.reshape(weight, [shape_of(weight)[0], shape_of(x)[3]])
    return builder.call(aten.linear.default, x, matrix, args["bias"])
