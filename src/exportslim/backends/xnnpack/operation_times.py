"""How long XNNPACK's float32 operations take, in rough nanoseconds on one core.

``cost`` prices a call before anything is emitted. This prices what was emitted, and counts the traffic to
memory, which decides between algorithms that trade multiplications for more passes over a tensor.
"""

import math

from exportslim.backends.quantization import Precision
from exportslim.backends.timing import Rates
from exportslim.backends.xnnpack.subgraph import Operation
from exportslim.graph import sizes

_CACHE_BYTES = 1 << 20
_ROWS_AT_ONCE = 6  # A matrix kernel takes as long for fewer.


def time_of(operation: Operation, rates: Rates) -> float:
    if operation.kind == "StaticReshape":  # It works in place.
        return rates.operation
    written = operation.output.bytes
    read = (
        written if operation.kind == "StaticSlice" else sum(x.bytes for x in operation.inputs if not x.load)
    )
    is_cached = read + written <= _CACHE_BYTES
    moving = (read + written) * (rates.cached_byte if is_cached else rates.streamed_byte)
    if operation.kind in ("Conv2d", "FullyConnected"):
        # The rate of a product includes reading its input from the cache.
        work = _multiplying(operation, rates) + (2 * written * rates.cached_byte if is_cached else moving)
        return rates.operation + work
    if operation.kind == "DepthwiseConv2d":
        taps = math.prod(operation.inputs[1].shape[1:-1])
        moving = max(moving, 2 * taps * sizes.hinted_numel(operation.output.shape) * rates.depthwise)
    return rates.operation + moving + _runs(operation) * rates.run


def _multiplying(operation: Operation, rates: Rates) -> float:
    x, filter_ = operation.inputs[:2]
    pixels, weights = sizes.hinted_numel(operation.output.shape[:-1]), math.prod(filter_.shape)
    taps = math.prod(filter_.shape[1:-1])
    is_direct = taps == 1 and sizes.hinted_numel(x.shape[:-1]) == pixels
    rate = rates.product[Precision.FLOAT] if is_direct else rates.indirect_product
    products = math.ceil(pixels / _ROWS_AT_ONCE) * _ROWS_AT_ONCE * weights
    finding = 0 if is_direct else taps * sizes.hinted_numel(operation.output.shape) * rates.tap
    return 2 * products * rate + finding + weights * x.dtype.itemsize * rates.filter_byte


def _runs(operation: Operation) -> int:
    """Return the number of pieces in which an operation writes its result."""
    source, shape = operation.inputs[0].shape, operation.output.shape
    if operation.kind == "DepthwiseConv2d":
        return sizes.hinted_numel(shape[:-1])
    if operation.kind == "StaticTranspose":
        changed = [dim for dim, old in enumerate(operation.attributes["perm"]) if dim != old]
        return sizes.hinted_numel(shape[: changed[-1] + 1])
    changed = [dim for dim, (a, b) in enumerate(zip(source, shape, strict=True)) if not sizes.same(a, b)]
    return sizes.hinted_numel(shape[: changed[-1]]) * len(operation.inputs) if changed else 0
