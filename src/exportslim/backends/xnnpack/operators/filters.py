"""What convolutions and fully connected layers share: an input, a filter and a bias of matching types."""

from typing import Any

import torch
from torch.fx import Node

from exportslim.backends.xnnpack.emitter import FLOATS, Emitter, require
from exportslim.backends.xnnpack.subgraph import Affine, Dynamic, Scales, Value
from exportslim.backends.xnnpack.weights import Weight
from exportslim.graph.nodes import arguments, dtype_of, is_getitem, name_of, shape_of, source_of, value_of
from exportslim.graph.sizes import Shape, same
from exportslim.ops.families import is_reshape
from exportslim.ops.qdq import is_dequantize, is_quantize

_LARGEST_BIAS = 2**30  # so that the products have room in the 32-bit accumulator


def filtered(
    g: Emitter,
    kind: str,
    x: Value,
    filter_: Value,
    bias: Weight | None,
    shape: Shape,
    dtype: torch.dtype,
    **attributes: Any,
) -> Value:
    """Emit an operation with the bias that its input calls for. ``dtype`` is that of a float result."""
    inputs = [x, filter_]
    if bias is not None:
        inputs.append(
            _integer_bias(x.quantization, filter_, bias)
            if isinstance(x.quantization, Affine)
            else bias.as_floats(torch.float16 if x.dtype == filter_.dtype == torch.float16 else torch.float32)
        )
    if isinstance(x.quantization, Dynamic):
        return g.append(kind, inputs, Value(shape, dtype), **attributes)
    return g.arithmetic(kind, inputs, shape, **attributes)


def scales_of(filter_: Value) -> torch.Tensor:
    quantization = filter_.quantization
    assert isinstance(quantization, Affine | Scales)
    return quantization.values if isinstance(quantization, Scales) else torch.tensor(quantization.scale)


def _integer_bias(of_input: Affine, filter_: Value, bias: Weight) -> Value:
    scales = scales_of(filter_) * of_input.scale
    codes = (bias.dequantized().double() / scales).round()
    require(bool((codes.abs() < _LARGEST_BIAS).all()), "its bias does not fit 32 bits at its scale")
    quantization = Scales(scales) if scales.dim() else Affine(float(scales))
    return Value(codes.shape, torch.int32, quantization, lambda: codes.to(torch.int32), bias.data_file)


def unquantized(x: Node, axes: int) -> Node | None:
    """Return the tensor that ``x`` is the dynamic int8 rounding of, if XNNPACK's rounding is as fine.

    XNNPACK chooses an asymmetric range for each block of the last ``axes`` axes.
    """
    if not is_dequantize(x) or not is_quantize(quantize := source_of(x)) or dtype_of(quantize) != torch.int8:
        return None
    source, args = source_of(quantize), arguments(quantize)
    parameters, read = ([_past_reshapes(p) for p in node.all_input_nodes[1:]] for node in (quantize, x))
    if len(parameters) != 2 or parameters != read or not all(map(is_getitem, parameters)):
        return None
    chooser = source_of(parameters[0])
    if "::choose_qparams" not in name_of(chooser) or [p.args for p in parameters] != [
        (chooser, 0),
        (chooser, 1),
    ]:
        return None
    has_full_range = args["quant_min"] in (None, -128, -127) and args["quant_max"] in (None, 127)
    if source_of(chooser) is not source or not has_full_range or dtype_of(source) != dtype_of(x):
        return None
    shape, block = shape_of(source), arguments(chooser).get("block_size")
    if block is not None and not all(
        same(size, whole) for size, whole in zip(map(value_of, block[-axes:]), shape[-axes:], strict=True)
    ):
        return None
    is_by_row = "per_token" in name_of(chooser)
    return source if dtype_of(source) in FLOATS and (axes == 1 or not is_by_row) else None


def _past_reshapes(node: Node) -> Node:
    while is_reshape(node):
        node = source_of(node)
    return node
