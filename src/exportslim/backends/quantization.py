"""What a target tells ``quantize``: which precisions it has kernels for, and what they cost."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.errors import InputError
from exportslim.graph.control_flow import nodes_at_any_depth
from exportslim.graph.journal import label_of, module_of
from exportslim.ops.qdq import chooses_parameters, is_conversion
from exportslim.ops.work import Kind, Work

# Takes a test for the calls that must stay in float, and returns a PT2E ``Quantizer``.
MakeQuantizer = Callable[[Callable[[Node], bool]], Any]

# How much longer a layer takes when it falls from an integer accelerator to the CPU beside it.
_FLOAT_FALLBACK = 50


class Precision(enum.Enum):
    """How a layer stores its weights and computes. The values are the names of the schemes."""

    FLOAT = "float"
    WEIGHT_FLOAT16 = "weight_float16"  # float16 weights, float32 arithmetic
    WEIGHT_INT8 = "weight_int8"  # int8 weights by channel, float arithmetic
    DYNAMIC_INT8 = "dynamic_int8"  # and int8 activations, with a range measured for each row as it comes
    STATIC_INT8 = "static_int8"  # and int8 activations and results, with calibrated ranges
    INT4 = "int4"  # 4-bit weights in groups, with dynamic int8 activations


@dataclass(frozen=True)
class Quantization:
    """A backend's quantized kernels.

    Attributes:
        cost: The cost of one call in a precision, given how many weights it reads, or None if there
            is no such kernel. Every call must have a cost in ``Precision.FLOAT``.
        integer_operators: The operators without weights, by name, that can run on static int8.
        quantizer: Makes the backend's PT2E ``Quantizer``, if the backend needs its own annotation.
            It then decides the form of static int8, and no other precision is used.
        processor: The processor that the costs describe, in words, if they are in nanoseconds.
        lookups: The precisions in which it reads the rows of a table.
    """

    cost: Callable[[Work, Precision, int], float | None]
    integer_operators: frozenset[str] = frozenset()
    quantizer: MakeQuantizer | None = None
    processor: str | None = None
    lookups: tuple[Precision, ...] = (Precision.WEIGHT_FLOAT16, Precision.WEIGHT_INT8, Precision.INT4)


def static_only(quantizer: MakeQuantizer, cost: Callable[[Work], float]) -> Quantization:
    """Return the quantization of an integer accelerator, on which a call costs ``cost``."""

    def cost_in(work: Work, precision: Precision, weights: int) -> float | None:
        if precision is Precision.FLOAT:
            return cost(work) * (_FLOAT_FALLBACK if weights and work.kind is Kind.CONTRACTION else 1)
        return cost(work) if precision is Precision.STATIC_INT8 else None

    return Quantization(cost_in, quantizer=quantizer)


def refuse_foreign_quantization(
    program: ExportedProgram, target: str, is_foreign: Callable[[Node], bool]
) -> None:
    """Refuse a program if one of its conversions is of a kind that the target has no kernel for."""
    for node in nodes_at_any_depth(program.graph_module):
        if (is_conversion(node) or chooses_parameters(node)) and is_foreign(node):
            place = f" in module {module}" if (module := module_of(node)) else ""
            raise InputError(
                f"This program was quantized for another target: {target} has no kernel for its "
                f"{label_of(node)}{place}. Quantize the float program with quantize(program, "
                f'"{target}", inputs=calls), or give the command --quantize.'
            )
