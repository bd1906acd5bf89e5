"""XNNPACK on a CPU. What it does not take falls to the portable kernels, which are far slower."""

import torch

from exportslim.analysis.work import Kind, Work
from exportslim.targets.portable import portable_cost
from exportslim.targets.target import Target

_MAX_RANK = 6
_DTYPES = (torch.float32, torch.float16, torch.int8)
# Rough nanoseconds on one core.
_PER_BYTE = {Kind.PERMUTE: 0.1}
_PER_PLAIN_BYTE = 0.05
_PER_MULTIPLY_OR_ADD = 0.02
_PER_OTHER_OPERATION = 0.1


def xnnpack_cost(work: Work) -> float:
    if work.kind is Kind.VIEW:
        return 0
    if work.kind is Kind.STRIDED_SLICE or work.dtype not in _DTYPES or len(work.shape) > _MAX_RANK:
        return portable_cost(work)
    per_operation = _PER_MULTIPLY_OR_ADD if work.kind is Kind.CONTRACTION else _PER_OTHER_OPERATION
    return work.bytes * _PER_BYTE.get(work.kind, _PER_PLAIN_BYTE) + work.arithmetic * per_operation


XNNPACK = Target(
    "xnnpack",
    xnnpack_cost,
    max_rank=_MAX_RANK,
    extra_passes=frozenset({"unrolling", "attention"}),
    moves_quantized=False,
)
