"""Declarations of convolutions, on the channels-last operator of ``nhwc``."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from exportslim.backends.xnnpack.emitter import FLOATS, Emitter, declares, require, static_numbers
from exportslim.backends.xnnpack.operators.filters import filtered, unquantized
from exportslim.backends.xnnpack.subgraph import DEPTHWISE_TAPS, HALF_FILTERS, Affine, Dynamic, Value
from exportslim.backends.xnnpack.weights import Weight, weight_of
from exportslim.graph import sizes
from exportslim.graph.nodes import arguments, dtype_of, shape_of
from exportslim.graph.sizes import Shape
from exportslim.ops.windows import per_axis

_FEW_CHANNELS = 16


@dataclass(frozen=True)
class Window:
    """Each field has an entry for the height and one for the width."""

    kernel: list[int]
    stride: list[int]
    dilation: list[int]
    before: list[int]  # padding
    after: list[int]

    @property
    def fills_a_kernel(self) -> bool:
        """Whether a depthwise kernel has just as many taps.

        A larger one multiplies the next window's pixels by weights of zero, and so spreads a NaN.
        """
        return math.prod(self.kernel) in DEPTHWISE_TAPS

    def of_convolution(
        self, groups: int, inputs: int, outputs: int, adjustment: Sequence[int] = (0, 0)
    ) -> dict[str, int]:
        """``inputs`` and ``outputs`` count the channels of one group."""
        channels = {"groups": groups, "group_input_channels": inputs, "group_output_channels": outputs}
        return self._attributes(kernel=self.kernel, subsampling=self.stride, adjustment=adjustment) | channels

    def of_pooling(self) -> dict[str, int]:
        return self._attributes(pooling=self.kernel, stride=self.stride)

    def _attributes(self, **pairs: Sequence[int]) -> dict[str, int]:
        sides = ("padding_top", "padding_left", "padding_bottom", "padding_right")
        attributes = dict(zip(sides, [*self.before, *self.after], strict=True))
        for name, (height, width) in {**pairs, "dilation": self.dilation}.items():
            attributes |= {f"{name}_height": height, f"{name}_width": width}
        return attributes


@declares("xnnpack::convolution")
def convolution(g: Emitter, node: Node) -> Value:
    args, dtype, shape = arguments(node), dtype_of(node), shape_of(node)
    require(dtype in FLOATS, f"XNNPACK does not compute in {dtype}")
    weight, bias = weight_of(g, args["weight"]), weight_of(g, args["bias"])
    require(weight, "its weight is computed at run time")
    assert weight
    stride, padding, dilation, extra = (
        pair(args[name]) for name in ("stride", "padding", "dilation", "output_padding")
    )
    groups, is_transposed = args["groups"], args["transposed"]
    weight = (_by_output_channel(weight, groups) if is_transposed else weight).permute([0, 2, 3, 1])
    outputs, *kernel, depth = weight.data.shape
    is_depthwise = depth == 1 and groups > 1 and not is_transposed
    if is_transposed:
        require(
            all(more < step for more, step in zip(extra, stride, strict=True)),
            "its output padding reaches its stride",
        )

    is_plain = groups == 1 and not is_transposed
    floats = unquantized(args["input"], axes=3) if is_plain and weight.scales is not None else None
    x, window = g.read(floats or args["input"]), Window(kernel, stride, dilation, padding, padding)
    if is_plain and depth < _FEW_CHANNELS:
        x, weight, window = _with_columns_as_channels(g, x, weight, window)
    if floats is not None:
        x = g.convert(x, torch.int8, Dynamic(3))
    elif x.dtype in FLOATS and is_transposed:  # XNNPACK has no transposed convolution in float16.
        x = g.convert(x, torch.float32)

    def filter_of(weight: Weight, axis: int = 0) -> Value:
        if x.dtype in FLOATS:
            return (
                weight.as_floats(torch.float32)
                if HALF_FILTERS in g.lacking
                else weight.as_filter(x.dtype, axis)
            )
        require(weight.scales is not None, "it mixes floats with quantized tensors")
        return weight.as_int8(axis, may_be_affine=isinstance(x.quantization, Affine))

    def convolved(weight: Weight, bias: Weight | None) -> Value:
        outputs, _, _, depth = weight.data.shape
        kind, adjustment = ("ConvTranspose2d", extra) if is_transposed else ("Conv2d", [0, 0])
        attributes = window.of_convolution(groups, depth, outputs // groups, adjustment)
        return filtered(g, kind, x, filter_of(weight), bias, [*shape[:3], outputs], dtype, **attributes)

    if is_depthwise:
        result = depthwise(g, x, filter_of(weight.permute([3, 1, 2, 0]), axis=3), bias, shape, window)
    elif is_plain and x.dtype in FLOATS and outputs == x.shape[3] == 1 and not window.fills_a_kernel:
        # XNNPACK would run one filter on one channel as a depthwise kernel, which spreads a NaN.
        result = g.narrow(convolved(_twice(weight), bias and _twice(bias)), 3, 0, 1)
    else:
        result = convolved(weight, bias)
    result = g.convert(result, dtype) if result.dtype in FLOATS else result
    return result if bias or args["bias"] is None else g.binary("Add", result, g.read(args["bias"]))


def depthwise(
    g: Emitter, x: Value, filter_: Value, bias: Weight | None, shape: Shape, window: Window
) -> Value:
    """Emit a convolution in which each filter reads one channel. The filters lie along the last axis."""
    channels = sizes.hint(x.shape[3])
    attributes = window.of_convolution(channels, 1, filter_.shape[3] // channels)
    return filtered(g, "DepthwiseConv2d", x, filter_, bias, shape, x.dtype, **attributes)


def _twice(weight: Weight) -> Weight:
    return Weight(torch.cat([weight.dequantized()] * 2), weight.data_file)


def _with_columns_as_channels(
    g: Emitter, x: Value, weight: Weight, window: Window
) -> tuple[Value, Weight, Window]:
    """Where windows begin and end at whole strides, as in a patch embedding, take each stride for one pixel.

    The kernels have a cost for each tap, and those for integers pad a tap's channels to four or eight.
    """
    (batch, height, width, channels), (rows, columns) = x.shape, window.kernel
    step, margin = window.stride[1], window.before[1]
    is_scaled_alike = weight.scales is None or weight.scales.shape[2:] == (1, 1)
    is_plain = window.dilation[1] == 1 and is_scaled_alike and sizes.is_static(height, width)
    if not is_plain or any(amount % step for amount in (width, columns, margin)):
        return x, weight, window
    padding = [window.before[0], margin // step]
    return (
        g.reshape(x, [batch, height, width // step, step * channels]),
        replace(weight, data=weight.data.unflatten(2, (-1, step)).flatten(3)),
        replace(
            window,
            kernel=[rows, columns // step],
            stride=[window.stride[0], 1],
            before=padding,
            after=padding,
        ),
    )


def dtype_of_filter(g: Emitter, x: Value) -> torch.dtype:
    """An older XNNPACK takes a float32 filter for a float16 input, and narrows it as it packs it."""
    return torch.float32 if HALF_FILTERS in g.lacking else x.dtype


def _by_output_channel(weight: Weight, groups: int) -> Weight:
    """A transposed convolution's ``[inputs, outputs / groups]`` weight as ``[outputs, inputs / groups]``."""
    if groups == 1:
        return weight.permute([1, 0, 2, 3])

    def regrouped(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)

    if weight.scales is None or weight.scales.shape[0] > 1:
        return Weight(regrouped(weight.dequantized()), weight.data_file)
    scales = weight.scales.expand(groups, weight.data.shape[1], -1, -1)
    return replace(weight, data=regrouped(weight.data), scales=regrouped(scales))


def pair(value: Any) -> list[int]:
    pair = per_axis(value, 2)
    static_numbers(pair, "a stride, a padding or a kernel's size")
    return pair
