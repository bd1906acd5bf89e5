"""Rules for quantize, dequantize and requantize."""

from torch.fx import Node

from exportslim.graph.nodes import (
    arguments,
    is_tensor,
    name_of,
    operands_of,
    rank_of,
    shape_of,
    source_of,
    tensors_of,
)
from exportslim.graph.sizes import is_one, product
from exportslim.ops.qdq import chooses_parameters, is_conversion
from exportslim.ops.rule import AxisRule, rule_for

_DIRECTIONS = ("quantize", "dequantize")


@rule_for(*(f"quantized_decomposed::{direction}_per_tensor" for direction in _DIRECTIONS))
def per_tensor(node: Node) -> AxisRule | None:
    (operand, _), *parameters = arguments(node).items()
    if any(is_tensor(value) and not is_one(product(shape_of(value))) for _, value in parameters):
        return None
    axes = range(rank_of(node))
    return AxisRule({operand: axes}, [axes])


@rule_for(*(f"quantized_decomposed::{direction}_per_channel" for direction in _DIRECTIONS))
def _per_channel(node: Node) -> AxisRule:
    axes = range(rank_of(node))
    channel = [axes[arguments(node)["axis"]]]
    return AxisRule({"input": axes, "scales": channel, "zero_points": channel}, [axes], dims=["axis"])


@rule_for(*(f"quantized_decomposed::{direction}_per_channel_group" for direction in _DIRECTIONS))
def _per_group(node: Node) -> AxisRule | None:
    """Rows are independent. Groups lie along the other axis."""
    tensors = {name: value for name, value in arguments(node).items() if is_tensor(value)}
    if any(rank_of(value) != 2 for value in tensors.values()):
        return None
    return AxisRule(dict.fromkeys(tensors, ("row", None)), [("row", None)], fixed=["row"])


def per_token(node: Node) -> AxisRule | None:
    """Return the rule of a step of dynamic quantization, in which each row has a scale of its own.

    It is not registered, since a pass could then put a slice between the steps, and a backend finds its
    kernel by seeing them together. A pass that moves them as one asks for the rule by name.
    """
    if "per_token" not in name_of(node) or not (is_conversion(node) or chooses_parameters(node)):
        return None
    axes = [*range(rank_of(source_of(node)) - 1), None]
    operands = {use.slot: axes for use, x in operands_of(node) if rank_of(x) == len(axes)}
    is_aligned = len(operands) == len(node.all_input_nodes)
    return AxisRule(operands, [axes] * len(tensors_of(node)), fixed=axes) if is_aligned else None
