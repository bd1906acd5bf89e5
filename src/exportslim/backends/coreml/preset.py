"""The ``coreml`` target.

Core ML's compiler fuses and schedules out of sight, so the costs are the generic ones: bytes and arithmetic.
"""

import functools

from exportslim.backends.coreml import partitioner
from exportslim.backends.coreml.forms import forms_of
from exportslim.backends.forms import Rewriter
from exportslim.backends.quantization import Precision, Quantization
from exportslim.backends.target import Target, bytes_and_arithmetic, is_from
from exportslim.driver.context import Context
from exportslim.ops.work import Work

_BYTES_PER_WEIGHT = {Precision.FLOAT: 2, Precision.WEIGHT_INT8: 1}  # It stores floats in 16 bits.


def _rewrite_refused_calls(context: Context) -> None:
    Rewriter(context, partitioner.takes, forms_of).run()


def _quantized_cost(work: Work, precision: Precision, weights: int) -> float | None:
    if precision not in _BYTES_PER_WEIGHT:
        return None
    return bytes_and_arithmetic(work) + weights * _BYTES_PER_WEIGHT[precision]


COREML = Target(
    "coreml",
    max_rank=partitioner.MAX_RANK,
    moves_quantized=False,
    passes={"forms": _rewrite_refused_calls},
    partitioners=partitioner.partitioners,
    owns=functools.partial(is_from, "executorch.backends.apple.coreml"),
    after_partitioning=(partitioner.leave_integer_state_outside,),
    runs_on_host=False,
    quantization=Quantization(_quantized_cost, lookups=(Precision.WEIGHT_INT8,)),
    needs_contiguous=lambda program: True,
    leftovers_to="xnnpack",
)
