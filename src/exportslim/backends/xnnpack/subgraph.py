"""XNNPACK's graph as plain data, close to the delegate's schema. It needs torch alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from exportslim.graph import sizes
from exportslim.graph.sizes import Shape

MAX_RANK = 6
DEPTHWISE_TAPS = (3, 4, 9, 25)  # the sizes of XNNPACK's depthwise kernels
MOST_DEPTHWISE_TAPS = max(DEPTHWISE_TAPS)
HALF_FILTERS = "convolution by a float16 filter"  # among what a release may lack
UNBOUNDED = (-math.inf, math.inf)


def is_short_sum(length: sizes.Size) -> bool:
    """Whether a product may sum this many elements. It adds in order, so its rounding errors add up."""
    return sizes.is_static(length) and length <= 1 << 14


class Affine(NamedTuple):
    """One scale and zero point for a whole tensor."""

    scale: float
    zero_point: int = 0


class Dynamic(NamedTuple):
    """A scale and zero point, chosen at run time, for each block of this many last axes."""

    axes: int


@dataclass(frozen=True, eq=False)
class Scales:
    """Symmetric scales of a weight: one for each position along ``axis``, or for each group of a row."""

    values: torch.Tensor
    axis: int = 0
    group_size: int | None = None
    bits: int = 8


Quantization = Affine | Dynamic | Scales


class DataFile(NamedTuple):
    """The ``.ptd`` that a weight goes to. It is found by its name if one is given, else by its content."""

    tag: str
    name: str | None = None


@dataclass(eq=False)
class Value:
    """A tensor.

    Attributes:
        load: Returns the elements of a weight. The runtime frees a weight's bytes once XNNPACK has packed
            them, so only filters and biases may be weights. Any other constant is an input.
        data_file: Where a weight goes, if not to the ``.pte``.
    """

    shape: Shape
    dtype: torch.dtype
    quantization: Quantization | None = None
    load: Callable[[], torch.Tensor] | None = None
    data_file: DataFile | None = None

    @property
    def bytes(self) -> int:
        return sizes.hinted_numel(self.shape) * self.dtype.itemsize


@dataclass(eq=False)
class Operation:
    kind: str  # the name of its class in the schema, less "XNN"
    inputs: list[Value]
    output: Value
    attributes: dict[str, Any] = field(default_factory=dict)
    bounds: tuple[float, float] = UNBOUNDED  # that the output is clamped to
    debug_handle: int = 0


@dataclass
class Subgraph:
    inputs: list[Value]
    operations: list[Operation]
    outputs: list[Value]

    @property
    def peak_bytes(self) -> int:
        """The most that the internal tensors take at once, at the example's sizes."""
        external = {*self.inputs, *self.outputs}
        last_reader = {x: operation for operation in self.operations for x in operation.inputs}
        live = peak = 0
        for operation in self.operations:
            live += 0 if operation.output in external else operation.output.bytes
            peak = max(peak, live)
            ended = {x for x in operation.inputs if last_reader[x] is operation}
            live -= sum(x.bytes for x in ended if x not in external and x.load is None)
        return peak
