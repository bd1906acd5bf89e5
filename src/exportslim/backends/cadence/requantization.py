"""Changing the scale of codes in one call, with no floats between.

quantize(dequantize(x))    ->    requantize(x)
"""

import torch
from torch.fx import Node

from exportslim.driver.context import Context
from exportslim.graph.nodes import dtype_of, name_of, source_of
from exportslim.ops.qdq import is_dequantize, is_quantize, parameters_of

_DTYPES = (torch.int8, torch.uint8, torch.int16, torch.uint16)


def fuse_requantization(context: Context) -> None:
    """The operator exists only once the user has imported Cadence's compiler."""
    if not hasattr(torch.ops.cadence, "requantize"):
        return
    for quantize in context.candidates(lambda node: is_quantize(node) and _has_whole_range(node)):
        dequantize = source_of(quantize)
        if not (is_dequantize(dequantize) and _has_whole_range(dequantize) and context.is_free(dequantize)):
            continue
        builder, scales = (
            context.builder(quantize),
            [*parameters_of(dequantize)[:2], *parameters_of(quantize)[:2]],
        )
        target = torch.ops.cadence.requantize.per_tensor
        fused = builder.call(target, source_of(dequantize), *scales, dtype_of(quantize))
        context.replace_if_cheaper({quantize: fused}, builder.created, "requantized in one call")


def _has_whole_range(conversion: Node) -> bool:
    """``requantize`` goes through float32, and clamps to the range of its dtype."""
    if "per_tensor" not in name_of(conversion) or len(conversion.all_input_nodes) > 1:
        return False
    *_, low, high, dtype = parameters_of(conversion)
    floats = dtype_of(source_of(conversion) if is_quantize(conversion) else conversion)
    is_whole = dtype in _DTYPES and (low, high) == (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return is_whole and floats == torch.float32
