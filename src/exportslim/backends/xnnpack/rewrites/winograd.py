"""A channels-last convolution as one call of Winograd's algorithm, with the movement that it needs.

    conv(x)                ->    winograd(x).reshape(batch, rows, columns, channels)[:, :height, :width]
    conv(x, dilation=d)    ->    the same on d * d images, each of every d-th row and column

The call gives whole tiles, in the order of the image's memory. It never reshapes, so it takes any dynamic
sizes. What follows it runs outside the delegate where XNNPACK cannot follow those.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from exportslim.backends.xnnpack import nhwc
from exportslim.graph import sizes
from exportslim.graph.builder import Builder
from exportslim.graph.nodes import arguments, shape_of
from exportslim.graph.sizes import Shape
from exportslim.graph.spans import Span
from exportslim.ops.windows import per_axis

aten = torch.ops.aten

Ints = Sequence[int]
Tile = tuple[int, int]  # the outputs that are computed together, down and across


def _shape_of_tiles(
    x: Tensor, weight: Tensor, stride: Ints, padding: Ints, dilation: Ints, tile: Ints
) -> Shape:
    axes = zip(x.shape[1:3], weight.shape[2:], stride, padding, dilation, tile, strict=True)
    rows, columns = (
        (size + 2 * margin - gap * (taps - 1) - 1) // (step * together) + 1
        for size, taps, step, margin, gap, together in axes
    )
    return [x.shape[0], rows, tile[0] * columns, tile[1] * weight.shape[0]]


def _compute(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
    tile: Ints,
) -> Tensor:
    shape = _shape_of_tiles(x, weight, stride, padding, dilation, tile)
    images = F.pad(x.permute(nhwc.TO_NCHW), [0, tile[1] - 1, 0, tile[0] - 1])
    result = F.conv2d(images, weight, bias, stride, padding, dilation, groups).permute(nhwc.TO_NHWC)
    return result[:, : tile[0] * shape[1], : tile[1] * shape[2] // tile[0]].reshape(shape).contiguous()


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None, *window: Any) -> Tensor:
    stride, padding, dilation, _, tile = window
    return x.new_empty(_shape_of_tiles(x, weight, stride, padding, dilation, tile))


_WINOGRAD = nhwc.define(
    "winograd(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, "
    "int groups, int[] tile) -> Tensor",
    _compute,
    _fake,
    counts_as="convolution",
)


def can_tile(tile: Tile, convolution: Node) -> bool:
    """Return whether each tiled axis has three taps and a stride of one, and if dilated, static sizes."""
    args = arguments(convolution)
    stride, dilation = (per_axis(args[name], 2) for name in ("stride", "dilation"))
    axes = zip(tile, shape_of(args["weight"])[2:], stride, dilation, strict=True)
    is_static = sizes.is_static(*shape_of(args["input"])[1:])
    return all(
        together == 1 or (taps == 3 and step == 1 and (gap == 1 or is_static))
        for together, taps, step, gap in axes
    )


def in_tiles(tile: Tile, builder: Builder, convolution: Node) -> Node:
    args = arguments(convolution)
    stride, padding, dilation = (per_axis(args[name], 2) for name in ("stride", "padding", "dilation"))
    phases = [gap if together > 1 else 1 for gap, together in zip(dilation, tile, strict=True)]
    x = _space_to_batch(builder, args["input"], phases, [a % b for a, b in zip(padding, phases, strict=True)])
    padding, dilation = ([a // b for a, b in zip(each, phases, strict=True)] for each in (padding, dilation))
    # Some sums skip a tile's first pixel, which therefore has to be padding.
    extra = [int(together > 1 and not margin) for together, margin in zip(tile, padding, strict=True)]
    padding = [margin + more for margin, more in zip(padding, extra, strict=True)]

    tiles = builder.call(
        _WINOGRAD, x, args["weight"], args["bias"], stride, padding, dilation, args["groups"], list(tile)
    )
    (batch, rows, columns, _), wanted = shape_of(tiles), shape_of(convolution)
    images = builder.reshape(tiles, [batch, tile[0] * rows, tile[1] * (columns // tile[0]), wanted[3]])
    images = _batch_to_space(builder, images, phases, wanted[0])
    for dim, (more, count) in enumerate(zip(extra, phases, strict=True), 1):
        images = builder.slice(images, dim, Span(more * count, wanted[dim]))
    return images


def _space_to_batch(builder: Builder, x: Node, phases: Ints, margins: Ints) -> Node:
    """Return an image for each phase of rows and columns, after padding by the margins and to whole steps."""
    if max(phases) == 1:
        return x
    ends = [
        margin + -(size + 2 * margin) % count
        for size, margin, count in zip(shape_of(x)[1:3], margins, phases, strict=True)
    ]
    if any(ends):
        x = builder.call(
            aten.constant_pad_nd.default, x, [0, 0, margins[1], ends[1], margins[0], ends[0]], 0.0
        )
    (batch, height, width, channels), (down, across) = shape_of(x), phases
    x = builder.reshape(x, [batch, height // down, down, width // across, across, channels])
    x = builder.permute(x, [0, 2, 4, 1, 3, 5])
    return builder.reshape(x, [batch * down * across, height // down, width // across, channels])


def _batch_to_space(builder: Builder, x: Node, phases: Ints, batch: sizes.Size) -> Node:
    if max(phases) == 1:
        return x
    (_, height, width, channels), (down, across) = shape_of(x), phases
    x = builder.permute(
        builder.reshape(x, [batch, down, across, height, width, channels]), [0, 3, 1, 4, 2, 5]
    )
    return builder.reshape(x, [batch, height * down, width * across, channels])
