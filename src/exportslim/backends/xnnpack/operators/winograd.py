"""Winograd's F(2, 3): two neighbouring outputs of a three-tap filter from four products, in place of six.

    m0 = (d0 - d2) g0    m1 = (d1 + d2) (g0 + g1 + g2) / 2    y0 = m0 + m1 + m2
    m3 = (d1 - d3) g2    m2 = (d1 - d2) (g1 - g0 - g2) / 2    y1 = m1 - m2 - m3

Nested along both axes, it takes 16 products for 36. Each product is a convolution over the channels. Each
output reads its own window alone, so a NaN reaches the same outputs as in a plain convolution. Larger tiles
lack that property, since they rely on other pixels cancelling.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from exportslim.backends.xnnpack.emitter import Emitter, declares, require
from exportslim.backends.xnnpack.operators.convolutions import Window, depthwise
from exportslim.backends.xnnpack.operators.filters import filtered
from exportslim.backends.xnnpack.operators.movement import joined
from exportslim.backends.xnnpack.subgraph import HALF_FILTERS, Value
from exportslim.backends.xnnpack.weights import Weight, weight_of
from exportslim.graph.nodes import arguments, shape_of
from exportslim.graph.sizes import Shape


class _Product(NamedTuple):
    """One of the four products along an axis. The input is halved, so that its sums cannot overflow."""

    pixels: tuple[int, int]  # of the four that a tile reads
    of_pixels: tuple[float, float]
    of_taps: tuple[float, float, float]


_PRODUCTS = (
    _Product((0, 2), (0.5, -0.5), (2, 0, 0)),
    _Product((1, 2), (0.5, 0.5), (1, 1, 1)),
    _Product((1, 2), (0.5, -0.5), (-1, 1, -1)),
    _Product((1, 3), (0.5, -0.5), (0, 0, 2)),
)
_IN_BOTH_OUTPUTS = _PRODUCTS[1]
_BEYOND_ANY_IMAGE = 1 << 30

_Pair = tuple[_Product | None, _Product | None]  # It holds None for an axis that is not tiled.


@declares("xnnpack::winograd")
def winograd(g: Emitter, node: Node) -> Value:
    args = arguments(node)
    x, weight, bias = g.read(args["input"]), weight_of(g, args["weight"]), weight_of(g, args["bias"])
    require(x.dtype == torch.float32, "it mixes floats with quantized tensors")
    assert weight
    (batch, rows, columns, channels), (high, wide) = shape_of(node), args["tile"]
    shape = [batch, rows, columns // high, channels // wide]
    kernel, padding = list(weight.data.shape[2:]), list(args["padding"])
    window = Window(kernel, list(args["stride"]), list(args["dilation"]), padding, padding)

    filters = _transformed_filters(weight.data, args["tile"])

    def multiplied(pair: _Pair) -> Value:
        offset = bias if set(pair) <= {None, _IN_BOTH_OUTPUTS} else None
        sums, filter_ = _transformed_input(g, x, pair, window, shape), replace(weight, data=filters[pair])
        return _convolved(g, sums, filter_, offset, pair, window, args["groups"], shape)

    def row(down: _Product | None) -> list[Value]:
        return _outputs(g, wide, lambda across: [multiplied((down, across))])

    pixels = _outputs(g, high, row)
    return joined(g, [joined(g, pixels[start : start + wide], 3) for start in range(0, high * wide, wide)], 2)


def _outputs(g: Emitter, tile: int, products: Callable[[_Product | None], list[Value]]) -> list[Value]:
    """Return the first outputs along an axis, and then the second. Products are summed while in the cache."""
    if tile == 1:
        return products(None)

    def each(kind: str, left: list[Value], right: list[Value]) -> list[Value]:
        return [g.binary(kind, a, b) for a, b in zip(left, right, strict=True)]

    m1, m2 = products(_PRODUCTS[1]), products(_PRODUCTS[2])
    first, second = each("Add", m1, m2), each("Subtract", m1, m2)
    return [*each("Add", first, products(_PRODUCTS[0])), *each("Subtract", second, products(_PRODUCTS[3]))]


def _transformed_input(g: Emitter, x: Value, pair: _Pair, of_layer: Window, shape: Shape) -> Value:
    """Emit one sum of pixels for every tile, as a depthwise convolution, which needs no slices or padding.

    No depthwise kernel has two taps, and a larger one would spread NaN. So an axis that is not tiled gets a
    second tap, which always falls on padding.
    """
    axes, factors, sizes = [], [], list(x.shape)
    for axis, (product, padding) in enumerate(zip(pair, of_layer.before, strict=True), 1):
        if product is None:
            axes.append((2, 1, _BEYOND_ANY_IMAGE, 0, _BEYOND_ANY_IMAGE))
            factors.append((1.0, 0.0))
        else:
            first, last = product.pixels
            axes.append((2, 2, last - first, padding - first, padding + last - 2))
            factors.append(product.of_pixels)
            sizes[axis] = shape[axis]
    taps = torch.tensor([a * b for a, b in itertools.product(*factors)])
    filter_ = Weight(taps.view(1, 2, 2, 1).expand(-1, -1, -1, x.shape[3])).as_floats(x.dtype)
    return depthwise(g, x, filter_, None, sizes, Window(*map(list, zip(*axes, strict=True))))


def _convolved(
    g: Emitter,
    x: Value,
    weight: Weight,
    bias: Weight | None,
    pair: _Pair,
    of_layer: Window,
    groups: int,
    shape: Shape,
) -> Value:
    """Emit one product. Along an axis that is not tiled, it is the layer's own convolution."""

    def untiled(amounts: list[int], neutral: int) -> list[int]:
        return [neutral if product else amount for product, amount in zip(pair, amounts, strict=True)]

    padding = untiled(of_layer.before, 0)
    kernel, stride, dilation = (
        untiled(each, 1) for each in (of_layer.kernel, of_layer.stride, of_layer.dilation)
    )
    filter_ = weight.as_floats(x.dtype) if HALF_FILTERS in g.lacking else weight.as_filter(x.dtype)
    outputs, _, _, depth = filter_.shape
    attributes = Window(kernel, stride, dilation, padding, padding).of_convolution(
        groups, depth, outputs // groups
    )
    return filtered(g, "Conv2d", x, filter_, bias, shape, x.dtype, **attributes)


def _transformed_filters(weight: Tensor, tile: Sequence[int]) -> dict[_Pair, Tensor]:
    """Return the sums of taps for each product, each rounded once, as ``[outputs, rows, columns, depth]``."""
    outputs, depth, *kernel = weight.shape
    down, across = map(_factors_of_taps, tile, kernel)
    taps = None if weight.is_meta else weight.permute(2, 3, 0, 1).flatten(2).flatten(0, 1).double()

    def transformed(rows: Tensor, columns: Tensor) -> Tensor:
        if taps is None:
            return torch.empty(outputs, len(rows), len(columns), depth, device="meta")
        sums = (torch.kron(rows, columns).double() @ taps).float()
        return sums.view(len(rows), len(columns), outputs, depth).permute(2, 0, 1, 3)

    return {(a, b): transformed(down[a], across[b]) for a in down for b in across}


def _factors_of_taps(tile: int, taps: int) -> dict[_Product | None, Tensor]:
    return {x: torch.tensor([x.of_taps]) for x in _PRODUCTS} if tile > 1 else {None: torch.eye(taps)}
