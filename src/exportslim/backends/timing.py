"""How long kernels take, in rough nanoseconds on one core.

The optimizer's costs, the choices of ``quantize`` and the warning of a slow fallback all read these figures.
Only their ratios matter much.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from exportslim.backends.quantization import Precision
from exportslim.graph import sizes
from exportslim.graph.nodes import arguments, bytes_of, shape_of
from exportslim.ops.work import Kind, Work


@dataclass(frozen=True)
class Rates:
    """The time of vectorized kernels, such as a delegate has, for each unit of their work.

    Attributes:
        processor: What they describe, in words.
        product: A multiply or an add in a matrix product or a convolution, by precision.
        indirect_product: The same in float32, in a convolution that finds its pixels through pointers.
        depthwise: The same in a depthwise convolution, which its loads limit in any precision.
        unvectorized: The same in a depthwise convolution that has too many taps for those kernels.
        tap: Finding the input of one tap for one element, which weighs where there are few channels.
        elementwise: Any other operation on one element.
        byte: Writing a byte, or reading one of a weight.
        permuted_byte: Transposing a byte.
        cached_byte: Reading or writing a byte, in an operation whose tensors fit the core's own cache.
        streamed_byte: The same where they do not.
        filter_byte: Fetching a byte of a filter, which the other layers have pushed out of the cache.
        run: Calling a kernel for one run of elements that lie side by side.
        operation: Shaping and setting up one operation, which the runtime does again in every call.
    """

    processor: str
    product: Mapping[Precision, float] = field(hash=False)
    indirect_product: float
    depthwise: float
    unvectorized: float
    tap: float
    elementwise: float
    byte: float
    permuted_byte: float
    cached_byte: float
    streamed_byte: float
    filter_byte: float
    run: float
    operation: float


# From the runtime's profiles, on a processor with AVX-512 and int8 dot products.
X86 = Rates(
    processor="an x86 processor with AVX-512 and VNNI",
    product={
        Precision.FLOAT: 0.008,
        Precision.WEIGHT_INT8: 0.0085,
        Precision.DYNAMIC_INT8: 0.0021,
        Precision.STATIC_INT8: 0.002,
        Precision.INT4: 0.004,
    },
    indirect_product=0.008,
    depthwise=0.03,
    unvectorized=0.25,
    tap=0.008,
    elementwise=0.05,
    byte=0.025,
    permuted_byte=0.1,
    cached_byte=0.017,
    streamed_byte=0.037,
    filter_byte=0.08,
    run=3,
    operation=500,
)

# From the same processor, with AVX-512 hidden. Only float32 was measured, and the rest is in proportion.
AVX2 = replace(X86, product={key: 2 * time for key, time in X86.product.items()}, indirect_product=0.031)

# Estimated from the instructions that a Cortex-A76 executes, at five a nanosecond. Instructions do not show
# the traffic to memory, for which 12 bytes a nanosecond are assumed.
NEON = Rates(
    processor="an Arm Cortex-A76",
    product={
        Precision.FLOAT: 0.034,
        Precision.WEIGHT_INT8: 0.044,
        Precision.DYNAMIC_INT8: 0.011,
        Precision.STATIC_INT8: 0.01,
        Precision.INT4: 0.018,
    },
    indirect_product=0.034,
    depthwise=0.1,
    unvectorized=0.8,
    tap=0.14,
    elementwise=0.15,
    byte=0.05,
    permuted_byte=0.14,
    cached_byte=0.025,
    streamed_byte=0.08,
    filter_byte=0.08,
    run=10,
    operation=240,
)

# The portable kernels are plain loops. Slices and cats copy runs, and a permute computes every index.
_PORTABLE_BY_KIND = {
    Kind.VIEW: 0,
    Kind.SLICE: 0.2,
    Kind.COPY: 0.5,
    Kind.STRIDED_SLICE: 3,
    Kind.PERMUTE: 5,
    Kind.ELEMENTWISE: 1,
    Kind.CONTRACTION: 1,
}
_SLOW_PORTABLE_KERNELS = {
    **dict.fromkeys(("where", "clamp", "exp", "log", "sin", "cos", "erf", "log1p", "pow"), 12),
    **dict.fromkeys(("avg_pool2d", "max_pool2d_with_indices"), 12),
    **dict.fromkeys(("gather", "scatter", "scatter_add", "flip", "_softmax", "_log_softmax"), 20),
    **dict.fromkeys(("upsample_bilinear2d", "grid_sampler_2d", "topk"), 25),
    **dict.fromkeys(("index", "index_put"), 45),
}


def portable_time(work: Work) -> float:
    if work.operator in _SLOW_PORTABLE_KERNELS:
        return _SLOW_PORTABLE_KERNELS[work.operator] * _visits(work)
    return _PORTABLE_BY_KIND[work.kind] * (work.elements + work.bytes / 16) + work.arithmetic


def _visits(work: Work) -> float:
    """Return the number of elements for which a slow kernel runs its loop."""
    args = arguments(work.node) if work.node else {}
    if window := args.get("kernel_size"):
        return sizes.hinted_numel(work.shape) * (math.prod(window) if len(window) > 1 else window[0] ** 2)
    if work.node and work.operator in ("scatter", "scatter_add", "index_put"):  # The rest is a plain copy.
        written = sizes.hinted_numel(shape_of(args["index"] if "index" in args else args["values"]))
        return written * work.bytes / max(bytes_of(work.node), 1)
    return work.elements if work.operator == "gather" else max(work.elements, work.arithmetic)
