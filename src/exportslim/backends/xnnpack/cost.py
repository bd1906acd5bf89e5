"""What a call costs on XNNPACK, in rough nanoseconds on one core.

What the delegate does not take falls to the portable kernels, which are far slower.
"""

import math

import torch
from torch.fx import Node

from exportslim.backends.quantization import Precision
from exportslim.backends.timing import Rates, portable_time
from exportslim.backends.xnnpack.emitter import DECLARATIONS
from exportslim.backends.xnnpack.nhwc import WINDOWS
from exportslim.backends.xnnpack.operators import Fragment, select
from exportslim.backends.xnnpack.rewrites.arithmetic import has_factors
from exportslim.backends.xnnpack.subgraph import MAX_RANK, MOST_DEPTHWISE_TAPS
from exportslim.graph import private
from exportslim.graph.nodes import bytes_of, is_getitem, name_of, operator_of, results_of, source_of
from exportslim.ops.qdq import is_conversion
from exportslim.ops.work import Kind, Work, work_of

BOUNDARY_COST = 500  # of entering and leaving the delegate

_DTYPES = (torch.float32, torch.float16, torch.int8)
_PER_PORTABLE_CALL = 200
_PER_GUARDED_SCORE = 20


def xnnpack_cost(rates: Rates, work: Work) -> float:
    """Return the cost of a call when we write the delegate."""
    if work.operator.startswith("xnnpack::"):
        return 0  # no pass can change it
    cost = cost_of(rates, work, _is_taken(work))
    if work.operator in WINDOWS and work.node:  # until it is channels-last, it is transposed in and out
        cost += (bytes_of(source_of(work.node)) * _share_of(work) + work.bytes) * rates.permuted_byte
    return cost


def cost_of(rates: Rates, work: Work, is_taken: bool) -> float:
    if work.kind is Kind.VIEW:
        return 0
    if not is_taken or work.dtype not in _DTYPES or len(work.shape) > MAX_RANK:
        return portable_time(work) + BOUNDARY_COST
    if work.kind is Kind.STRIDED_SLICE:  # it copies short runs, as the portable kernel does
        return portable_time(work)
    moving = work.bytes * (rates.permuted_byte if work.kind is Kind.PERMUTE else rates.byte)
    if work.kind is Kind.CONTRACTION:
        return moving + _multiplying(rates, work)
    return moving + work.arithmetic * rates.elementwise


def saving_of(rates: Rates, node: Node) -> float:
    """Return what delegating a node saves. Products and quantized tensors are worth it at any size."""
    if is_conversion(node) or name_of(node).startswith("xnnpack::"):
        return math.inf
    work = work_of(source_of(node) if is_getitem(node) else node)
    if work is None or work.kind is Kind.VIEW:
        return 0
    if work.kind is Kind.CONTRACTION:
        return math.inf
    return portable_time(work) + _PER_PORTABLE_CALL - cost_of(rates, work, is_taken=True)


def is_declared(node: Node) -> bool:
    """Whether a declaration takes the call, given that its weights are constants."""
    return all(isinstance(select(result), Fragment) for result in results_of(node).values())


def _is_taken(work: Work) -> bool:
    """Whether the delegate takes a call. It takes planned movement, and as a rule a composite's pieces."""
    if work.node is None or work.operator in WINDOWS or has_factors(work.node):
        return True
    return (
        is_declared(work.node)
        if work.operator in DECLARATIONS
        else private.is_composite(operator_of(work.node))
    )


def _share_of(work: Work) -> float:
    assert work.node
    return work.bytes / max(bytes_of(work.node), 1)


def _multiplying(rates: Rates, work: Work) -> float:
    products = work.arithmetic * rates.product[Precision.FLOAT]
    if work.operator == "scaled_dot_product_attention" and work.elements:
        # Decomposed, it copies its operands and tests every score outside the delegate.
        rows, columns = work.shape[-2:]
        scores = work.arithmetic / (4 * columns)
        copied = scores / rows * columns + work.elements
        return products + scores * _PER_GUARDED_SCORE + 4 * copied + 8 * BOUNDARY_COST
    if work.is_depthwise:
        return work.arithmetic * (rates.unvectorized if work.taps > MOST_DEPTHWISE_TAPS else rates.depthwise)
    return products + work.taps * work.elements * rates.tap
