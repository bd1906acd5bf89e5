"""What a call costs on a Cortex-M, in rough cycles, judged from the kernels' loops and fitted to no device.

It counts elements and not bytes, since a program is best optimized in floats, and runs in integers.
"""

from exportslim.ops.work import Kind, Work

_CALL = 200
_PER_ELEMENT = {
    Kind.SLICE: 0.5,  # A slice and a cat copy runs.
    Kind.COPY: 0.5,
    Kind.STRIDED_SLICE: 3,
    Kind.PERMUTE: 4,
    Kind.ELEMENTWISE: 6,  # Each result is rescaled and clamped, or converted.
    Kind.CONTRACTION: 6,
}
_PER_OPERATION = 0.25
_PER_BYTE = 1 / 64  # It decides for the narrower of two tensors, since memory is short.


def cortex_m_cost(work: Work) -> float:
    if work.kind is Kind.VIEW:
        return 0
    return (
        _CALL
        + _PER_ELEMENT[work.kind] * work.elements
        + _PER_OPERATION * work.arithmetic
        + _PER_BYTE * work.bytes
    )
