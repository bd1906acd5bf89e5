"""Making the runtime refuse a batch of zero images.

Given one, XNNPACK's convolutions and poolings return before they compute the height and width of their
result, and the caller gets whatever was on the stack. So a subgraph first takes one element of each dynamic
batch, which fails if there is none. XNNPACK would delete that as dead code, so it becomes a factor of one on
the smallest tensor that follows.
"""

from dataclasses import replace

import torch

from exportslim.backends.xnnpack.emitter import FLOATS, Emitter
from exportslim.backends.xnnpack.subgraph import Affine, Dynamic, Operation, Subgraph, Value
from exportslim.graph import sizes

_WINDOWS = frozenset({"Conv2d", "DepthwiseConv2d", "ConvTranspose2d", "MaxPooling2d", "AvgPooling2d"})


def refusing_empty_batches(subgraph: Subgraph) -> Subgraph:
    operations = list(subgraph.operations)
    windows = [each for each in operations if each.kind in _WINDOWS]
    batches = {sizes.key(window.output.shape[0]): window.output for window in reversed(windows)}
    for result in batches.values():
        if not sizes.is_static(result.shape[0]):
            start = [each.output for each in operations].index(result)
            operations[start:] = _with_check(_images_of(operations[start], operations), operations[start:])
    return replace(subgraph, operations=operations)


def _images_of(window: Operation, operations: list[Operation]) -> Value:
    """Return the window's input. Only a kernel can read dynamic int8, so the floats stand in for that."""
    x = window.inputs[0]
    if isinstance(x.quantization, Dynamic):
        return next(each.inputs[0] for each in operations if each.output is x)
    return x


def _with_check(images: Value, operations: list[Operation]) -> list[Operation]:
    can_be_scaled = (
        each for each in operations if each.output.shape and not isinstance(each.output.quantization, Dynamic)
    )
    smallest = min(can_be_scaled, key=lambda each: each.output.bytes)
    place, result, g = operations.index(smallest), smallest.output, Emitter(None)

    first = g.emit("StaticSlice", [images], [1] * 4, num_dims=4, offsets=[0] * 4, sizes=[1] * 4)
    first = g.convert(g.reshape(first, [1]), torch.float32)
    finite = g.convert(g.convert(first, torch.int8, Affine(1.0)), torch.float32)  # No code stands for NaN.
    one = g.convert(g.clamp(finite, 1, 1), result.dtype if result.dtype in FLOATS else torch.float32)

    g.operations += [*operations[:place], replace(smallest, output=(unscaled := replace(result)))]
    g.convert(g.binary("Multiply", g.convert(unscaled, one.dtype), one), result.dtype, result.quantization)
    g.operations[-1].output = result
    return [*g.operations, *operations[place + 1 :]]
