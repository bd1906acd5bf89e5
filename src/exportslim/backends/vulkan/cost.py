"""What a call costs on Vulkan, in bytes that the GPU writes. Nothing here was fitted to a device.

Every call is one shader, a reshape too, since a tensor's texels depend on its shape.
"""

from exportslim.backends.quantization import Precision
from exportslim.graph.nodes import arguments, name_of, rank_of, shape_of, source_of
from exportslim.graph.sizes import is_one
from exportslim.ops.work import Kind, Work

_DISPATCH = 4096
_BYTES_PER_OPERATION = 1 / 16
_TEXEL = 4  # channels


def vulkan_cost(work: Work) -> float:
    """A reshape counts as free all the same, since the passes plan with reshapes that they do not price."""
    return 0 if work.kind is Kind.VIEW else _DISPATCH + work.bytes + work.arithmetic * _BYTES_PER_OPERATION


def quantized_cost(work: Work, precision: Precision, weights: int) -> float | None:
    if precision is Precision.FLOAT:
        return vulkan_cost(work) + 4 * weights
    if not _has_shader(work, precision):
        return None
    return vulkan_cost(work.scaled(1 / 4) if precision is Precision.STATIC_INT8 else work) + weights


def _has_shader(work: Work, precision: Precision) -> bool:
    """A linear layer has one for int8 weights, and a convolution of one image has one for static int8."""
    if work.node is None:
        return False
    x = source_of(work.node)
    if not work.taps:
        return precision is Precision.WEIGHT_INT8 and name_of(work.node) == "linear" and rank_of(x) > 1
    if precision is not Precision.STATIC_INT8 or rank_of(x) != 4 or not is_one(shape_of(x)[0]):
        return False
    args = arguments(work.node)
    filters, depth, *_ = shape_of(args["weight"])
    if is_one(depth) and args["groups"] == filters:
        return filters % _TEXEL == 0
    return args["groups"] == 1 or depth % _TEXEL == 0
