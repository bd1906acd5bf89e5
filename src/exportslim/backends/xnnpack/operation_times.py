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
_PER_OPERATION = 500  # The runtime shapes and sets up each one again in every call.
_PER_RUN = 3  # of elements that lie side by side, for each of which a kernel is called
_ROWS_AT_ONCE = 6  # A matrix kernel takes as long for fewer.


def time_of(operation: Operation, rates: Rates) -> float:
    if operation.kind == "StaticReshape":  # It works in place.
        return _PER_OPERATION
    read = sum(x.bytes for x in operation.inputs if x.load is None)
    moved = (operation.output.bytes if operation.kind == "StaticSlice" else read) + operation.output.bytes
    moving = moved * (rates.cached_byte if moved <= _CACHE_BYTES else rates.streamed_byte)
    if operation.kind in ("Conv2d", "FullyConnected"):
        return _PER_OPERATION + moving + _multiplying(operation, rates)
    return _PER_OPERATION + moving + _runs(operation) * _PER_RUN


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
