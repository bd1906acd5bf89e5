"""XNNPACK's quantized kernels, and what they cost."""

import functools

from exportslim.backends.quantization import Precision, Quantization
from exportslim.backends.timing import Rates
from exportslim.graph.nodes import arguments
from exportslim.ops.work import Kind, Work

_BYTES_PER_WEIGHT = {Precision.FLOAT: 4, Precision.INT4: 0.5625}
_INTEGER_OPERATORS = frozenset(
    {"add", "sub", "mul", "cat", "mean", "max_pool2d", "adaptive_avg_pool2d"}
    | {"hardswish", "leaky_relu", "sigmoid"}
    | {"view", "reshape", "flatten", "permute", "transpose", "slice"}
)


def quantization_at(rates: Rates, widens_filters: bool = True) -> Quantization:
    """``widens_filters`` says whether the delegate is handed a float16 filter that is cast to float32."""
    cost = functools.partial(_cost, rates, widens_filters)
    return Quantization(cost, _INTEGER_OPERATORS, processor=rates.processor)


def _cost(rates: Rates, widens_filters: bool, work: Work, precision: Precision, weights: int) -> float | None:
    is_convolution = work.taps > 0
    if precision is Precision.WEIGHT_FLOAT16:  # XNNPACK widens such a filter once, as it packs it.
        if not widens_filters or (is_convolution and len(work.shape) > 4):
            return None
        precision = Precision.FLOAT
    if is_convolution and precision is not Precision.FLOAT and not _has_convolution(work, precision):
        return None
    written = 0 if work.kind is Kind.VIEW else work.bytes * rates.byte
    if precision is Precision.STATIC_INT8:
        written /= 4
    if work.kind is not Kind.CONTRACTION:
        return 2 * written
    rate = rates.depthwise if work.is_depthwise else rates.product[precision]
    read = weights * _BYTES_PER_WEIGHT.get(precision, 1) * rates.byte
    return work.arithmetic * rate + read + written


def _has_convolution(work: Work, precision: Precision) -> bool:
    if precision is Precision.DYNAMIC_INT8:
        return len(work.shape) <= 4 and work.node is not None and arguments(work.node)["groups"] == 1
    return precision is Precision.STATIC_INT8 and len(work.shape) <= 4
