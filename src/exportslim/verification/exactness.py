"""Which results leave no room for rounding, and which operators define the sign of a zero."""

import networkx as nx
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from exportslim.graph.control_flow import bodies_of
from exportslim.graph.nodes import (
    arguments,
    is_tensor,
    name_of,
    operator_of,
    placeholders,
    returned,
    tensors_of,
    value_of,
)
from exportslim.ops.effects import may_alias, written_by
from exportslim.ops.families import CATS, EXPANDS, PERMUTES, RESHAPES, SLICES, SPLITS
from exportslim.verification.distance import is_inexact

_MOVEMENT = (
    (RESHAPES | PERMUTES | SLICES | SPLITS | EXPANDS | CATS)
    | {"stack", "hstack", "vstack", "repeat", "tile", "repeat_interleave", "flip", "roll", "rot90"}
    | {"clone", "contiguous", "copy", "lift_fresh", "lift_fresh_copy", "to", "_to_copy", "type_as"}
    | {"as_strided", "diagonal", "unfold", "im2col", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"}
    | {"embedding", "index", "index_select", "gather", "take", "take_along_dim", "masked_select"}
    | {"index_put", "index_copy", "index_fill", "scatter", "slice_scatter", "select_scatter"}
    | {"where", "masked_fill", "masked_scatter", "tril", "triu", "pad", "constant_pad_nd"}
    | {f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)}
    | {form.format(fill) for fill in ("full", "zeros", "ones") for form in ("{}", "{}_like", "new_{}")}
    | {"fill", "zero", "scalar_tensor", "dropout"}
)
# With one of these arguments set, an operator of movement computes.
_ARITHMETIC_SWITCHES = ("accumulate", "reduce", "train")
# IEEE 754 gives the sign of each zero that these return.
_SIGNED_ARITHMETIC = frozenset(
    {"add", "sub", "rsub", "mul", "div", "neg", "abs", "copysign", "sqrt", "reciprocal", "square"}
    | {"floor", "ceil", "trunc", "round", "tanh", "to", "_to_copy", "type_as", "copy"}
)
# These return one of their operands, and either one if they are zeros of opposite signs.
_EXTREMA = frozenset(
    {"relu", "relu6", "hardtanh", "clamp", "clamp_min", "clamp_max", "maximum", "minimum"}
    | {"max", "min", "amax", "amin", "sort", "topk", "max_pool2d", "max_pool2d_with_indices"}
)


def only_moves(node: Node) -> bool:
    """Whether each element of the result is a literal, or an operand's element in as wide a dtype."""
    if _functional_name(node) not in _MOVEMENT or any(map(arguments(node).get, _ARITHMETIC_SWITCHES)):
        return False
    operands = [value_of(x) for x in node.all_input_nodes if is_tensor(x)]
    return all(
        torch.promote_types(operand.dtype, result.dtype) == result.dtype
        for operand in filter(is_inexact, operands)
        for result in filter(is_inexact, tensors_of(node))
    )


def defines_sign_of_zero(node: Node, has_negative_zeros: bool) -> bool:
    """Whether all correct kernels give the same zeros. Sums and approximated functions do not."""
    name = _functional_name(node)
    return only_moves(node) or name in _SIGNED_ARITHMETIC or (name in _EXTREMA and not has_negative_zeros)


def rounded_nodes(program: ExportedProgram) -> set[Node]:
    """Return the nodes whose value, in any call, depends on float arithmetic."""
    module, holders = program.graph_module, _holders(program)
    influence: nx.DiGraph = nx.DiGraph()
    influence.add_node(module)  # stands for the arithmetic
    for node in module.graph.nodes:
        influence.add_edges_from((operand, node) for operand in node.all_input_nodes)
        if _rounds(node):
            influence.add_edge(module, node)
        waiting = list(written_by(node))
        while waiting:
            influence.add_edge(node, written := waiting.pop())
            waiting += may_alias(written)
    for spec, result in zip(program.graph_signature.output_specs, returned(module.graph), strict=True):
        kind = "input" if spec.kind is OutputKind.USER_INPUT_MUTATION else "state"
        if holder := holders.get(f"{kind} {spec.target}"):
            influence.add_edge(result, holder)
    return nx.descendants(influence, module)


def exact_values(program: ExportedProgram, output_names: list[str]) -> set[str]:
    """Return the outputs, inputs and state that only movement reaches, named as in an ``Observation``."""
    results = returned(program.graph)
    holders = dict(zip(output_names, results[len(results) - len(output_names) :], strict=True))
    rounded = rounded_nodes(program)
    return {name for name, node in (holders | _holders(program)).items() if node not in rounded}


def _holders(program: ExportedProgram) -> dict[str, Node]:
    pairs = zip(program.graph_signature.input_specs, placeholders(program.graph), strict=True)
    return {f"state {spec.target}" if spec.target else f"input {node.name}": node for spec, node in pairs}


def _rounds(node: Node) -> bool:
    if operator_of(node) is None:
        if bodies := bodies_of(node):
            return any(_rounds(each) for body in bodies for each in body.graph.nodes)
        # What is left computes on numbers, or wraps a custom operator or a delegate.
        is_opaque = hasattr(node.target, "namespace")
        return node.op == "call_function" and (is_opaque or isinstance(value_of(node), torch.SymFloat))
    if "val" not in node.meta:  # This is an assertion.
        return False
    # A custom operator may compute in floats whatever it returns, as quantizing does.
    involved = [node, *node.all_input_nodes] if "::" in name_of(node) else [node]
    return any(is_inexact(x) for each in involved for x in tensors_of(each)) and not only_moves(node)


def _functional_name(node: Node) -> str:
    return name_of(node).removesuffix("_")
