"""Declarations of pooling and resampling, on the channels-last operators of ``nhwc``."""

import math
from dataclasses import replace

import torch
from torch.fx import Node

from exportslim.backends.xnnpack.emitter import FLOATS, Emitter, declares, require, static_numbers
from exportslim.backends.xnnpack.operators.convolutions import Window, depthwise, dtype_of_filter, pair
from exportslim.backends.xnnpack.operators.movement import expanded, joined
from exportslim.backends.xnnpack.subgraph import Value
from exportslim.backends.xnnpack.weights import Weight
from exportslim.graph import sizes
from exportslim.graph.nodes import arguments, name_of, shape_of, source_of
from exportslim.graph.sizes import Shape

_ALIGN_CORNERS = 0x8


@declares("xnnpack::max_pool2d", "xnnpack::avg_pool2d")
def pooling(g: Emitter, node: Node) -> Value:
    args, shape, x = arguments(node), shape_of(node), g.read(source_of(node))
    kernel, padding = pair(args["kernel_size"]), pair(args["padding"])
    stride, dilation = pair(args["stride"] or kernel), pair(args.get("dilation", 1))
    require(kernel != [1, 1], "XNNPACK pools no single element")
    require(
        all(step <= size for step, size in zip(stride, kernel, strict=True)), "its stride is above its kernel"
    )
    require(args.get("divisor_override") is None, "XNNPACK's average takes no divisor")
    require(sizes.is_static(x.shape[3]), "its channels are known only at run time")
    beyond = [0, 0]  # how far the last window reaches past the padding
    for axis in range(2) if args["ceil_mode"] else ():
        span, extent = (kernel[axis] - 1) * dilation[axis] + 1, x.shape[axis + 1]
        if sizes.is_static(extent):
            beyond[axis] = max((shape[axis + 1] - 1) * stride[axis] + span - extent - 2 * padding[axis], 0)
        else:  # This rounds any size up, and lets no window start after the last element.
            beyond[axis] = min(stride[axis] - 1, span - 1 - padding[axis])
    window = Window(kernel, stride, dilation, padding, [a + b for a, b in zip(padding, beyond, strict=True)])
    if "max" in name_of(node):
        return g.keeping_nan(x, lambda x: _maximum(g, x, shape, window))
    require(x.dtype in FLOATS, "XNNPACK averages no quantized tensor")
    counts_padding = args["count_include_pad"]
    if window.fills_a_kernel and not any(beyond) and (counts_padding or not any(padding)):
        return g.keeping_nan(x, lambda x: _weighted_sums(g, x, shape, window, 1 / math.prod(kernel), 0))
    if counts_padding:  # XNNPACK's average never counts its own padding.
        x = g.pad(x, [0, *padding, 0], [0, *padding, 0], 0)
        window = replace(window, before=[0, 0], after=beyond)
    return g.in_float32(x, lambda x: _average(g, x, shape, window))  # Its sum would overflow in float16.


def _maximum(g: Emitter, x: Value, shape: Shape, window: Window) -> Value:
    is_dense = window.dilation == [1, 1]
    require(is_dense or not any(window.after), "XNNPACK pads a dilated window with its nearest element")
    pooled = g.emit("MaxPooling2d", [x], shape, **window.of_pooling())
    if x.dtype not in FLOATS or not g.processors.comparisons_drop_nan:
        return pooled
    # This factor is NaN in the windows that hold a NaN, and one in the others.
    if window.fills_a_kernel:
        factor = _weighted_sums(g, g.clamp(x, -1, 1), shape, window, weight=0, offset=1)
    else:
        require(is_dense, "XNNPACK would lose a NaN in a dilated window of this size")
        factor = g.clamp(_average(g, g.clamp(x, -1, 1), shape, window), 1, 1)
    return g.binary("Multiply", pooled, factor)


def _average(g: Emitter, x: Value, shape: Shape, window: Window) -> Value:
    """Where comparisons drop NaN, the kernel gives minus infinity for it, whatever the sign of ``x``.

    The difference of the results for both signs is then NaN again.
    """

    def pooled(x: Value) -> Value:
        return g.arithmetic("AvgPooling2d", [x], shape, **window.of_pooling())

    if not g.processors.comparisons_drop_nan:
        return pooled(x)
    return g.binary("Subtract", *(pooled(g.binary("Multiply", x, half)) for half in (0.5, -0.5)))


def _weighted_sums(g: Emitter, x: Value, shape: Shape, window: Window, weight: float, offset: float) -> Value:
    """Return ``weight * sum + offset`` for each window of each channel, as a depthwise convolution."""
    channels = x.shape[3]
    taps = Weight(torch.tensor(float(weight)).expand(1, *window.kernel, channels))
    bias = Weight(torch.tensor(float(offset)).expand(channels))
    return depthwise(g, x, taps.as_floats(dtype_of_filter(g, x)), bias, shape, window)


@declares("xnnpack::upsample_bilinear2d")
def bilinear(g: Emitter, node: Node) -> Value:
    x, shape, args = g.read(source_of(node)), shape_of(node), arguments(node)
    require(sizes.is_static(*shape[1:3]), "XNNPACK resizes only to a static size")
    require(args["align_corners"] or _scales_are_ratios(node), "its scale is not the ratio of its sizes")
    flags = _ALIGN_CORNERS if args["align_corners"] else 0
    return g.emit("StaticResizeBilinear2D", [x], shape, new_height=shape[1], new_width=shape[2], flags=flags)


@declares("xnnpack::upsample_nearest2d")
def nearest(g: Emitter, node: Node) -> Value:
    x, shape = g.read(source_of(node)), shape_of(node)
    batch, height, width, channels = x.shape
    down, across = sizes.quotient(shape[1], height), sizes.quotient(shape[2], width)
    is_whole = isinstance(down, int) and isinstance(across, int) and _scales_are_ratios(node)
    require(is_whole, "its scale is no whole number")
    assert down and across
    pixels = g.reshape(x, [sizes.product([batch, height]), 1, width, 1, channels])
    if x.dtype in FLOATS:
        return g.reshape(expanded(g, pixels, [pixels.shape[0], down, width, across, channels]), shape)
    return g.reshape(joined(g, [joined(g, [pixels] * across, 3)] * down, 1), shape)


def _scales_are_ratios(node: Node) -> bool:
    """PyTorch samples by the given scale, and XNNPACK by the ratio of the sizes, which are rounded."""
    scales, before, after = arguments(node)["scale_factors"], shape_of(source_of(node)), shape_of(node)
    if scales is None:
        return True
    static_numbers(scales, "the scale")
    ratios = [float(scale).as_integer_ratio() for scale in scales]
    return all(
        sizes.same(old * up, new * down)
        for old, new, (up, down) in zip(before[1:3], after[1:3], ratios, strict=True)
    )
