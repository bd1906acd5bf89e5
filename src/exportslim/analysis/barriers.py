"""Barriers: the nodes whose meaning is more than their operands' values, and which passes must leave.

Everywhere else a tensor is just a value, and passes may change its strides. A barrier records those of
its operands, so that ``driver.repair`` can restore them. It lives in the node's metadata, and so follows
the node when a body is inlined.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from exportslim.analysis.aliases import Storages
from exportslim.graph import sizes, strides
from exportslim.graph.control_flow import flow_of
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import (
    Slot,
    is_getitem,
    name_of,
    operands_of,
    operator_of,
    results_of,
    tensors_of,
    value_of,
)
from exportslim.graph.symbols import positive_sizes_born_in
from exportslim.ops import effects
from exportslim.ops.families import SLICES, SPLITS
from exportslim.ops.qdq import chooses_parameters, is_conversion

DYNAMIC_PARAMETERS = "its quantization parameters are computed as the program runs"
_KEY = "exportslim_barrier"


@dataclass(frozen=True)
class Barrier:
    reason: str
    operands: dict[Slot, torch.Tensor]
    replaceable: bool  # by a node that has the same value and the same strides


def barrier_of(node: Node) -> Barrier | None:
    return node.meta.get(_KEY)


def mark_barrier(node: Node, reason: str, replaceable: bool = False, holds_strides: bool = True) -> None:
    if (old := barrier_of(node)) is None or (old.replaceable and not replaceable):
        operands = {use.slot: value_of(x) for use, x in operands_of(node) if holds_strides}
        node.meta[_KEY] = Barrier(reason, operands, replaceable)


def clear_barrier(node: Node) -> None:
    node.meta.pop(_KEY, None)


def mark_barriers(editor: Editor, graph: Graph, trusted: frozenset[object]) -> None:
    """``trusted`` holds operators that the caller vouches for."""
    storages, symbols = Storages(graph), editor.symbols(graph)
    formatted: set[Node] = set()
    positive: set[Any] = set()  # sizes from data, which are then like any dynamic size
    for node in graph.nodes:
        if node.op == "output":
            continue
        inputs = node.all_input_nodes
        if operator_of(node) and not all("val" in x.meta for x in (*inputs, *results_of(node).values())):
            mark_barrier(node, 'it or an operand has no meta["val"], so its shape is unknown')
        elif any(map(storages.is_written, (node, *inputs))):
            mark_barrier(node, "it touches memory that is written in place")
        elif node.op.startswith("call") and not flow_of(node) and not effects.is_metadata_check(node):
            if not effects.is_known(node) and not trusted & {node.target, operator_of(node)}:
                mark_barrier(node, "the operator is unknown")
            elif effects.is_random(node):
                mark_barrier(node, "it draws random numbers")
            elif is_conversion(node) and any(map(_is_computed, inputs[1:])):
                mark_barrier(node, DYNAMIC_PARAMETERS, holds_strides=False)  # A copy would break the pattern.
        positive.update(positive_sizes_born_in(node))
        usable = positive if positive and _only_passes_sizes_on(node) else ()
        if effects.binds_a_symbol(node) or not all(symbols.explain(x, usable) for x in (node, *inputs)):
            mark_barrier(node, "its size depends on data", replaceable=not effects.binds_a_symbol(node))
        if effects.sets_memory_format(node) or (
            _is_channels_last(node) and (not inputs or formatted.intersection(inputs))
        ):
            formatted.add(node)
        if node in formatted or formatted.intersection(inputs):
            mark_barrier(node, "it works on a channels-last tensor", replaceable=True)
        if effects.reads_strides(node):
            _mark_views_under(node)
    if editor.caller(graph) is None:
        _mark_permuted_inputs(editor, graph)


def _only_passes_sizes_on(node: Node) -> bool:
    """Return whether the node's sizes from data all come with its operands, and it is no slice.

    Otherwise a pass could move the use of such a size above the node that computes it.
    """
    given = free_unbacked_symbols([tensor for x in node.all_input_nodes for tensor in tensors_of(x)])
    is_cut = name_of(node) in SLICES | SPLITS
    return not is_cut and given.issuperset(free_unbacked_symbols(tensors_of(node)))


def _mark_permuted_inputs(editor: Editor, graph: Graph) -> None:
    """The runtime takes an input in its example's dim order, and most kernels misread an unusual one."""
    permuted: set[Node] = set()
    for node in graph.nodes:
        is_reached = node.op != "output" and not permuted.isdisjoint(node.all_input_nodes)
        if is_reached:
            mark_barrier(node, "it works on an input with an unusual dim order", replaceable=True)
        is_given = node.op == "placeholder" and editor.constant(node) is None
        if (is_reached or is_given) and any(map(_is_permuted, tensors_of(node))):
            permuted.add(node)


def _is_permuted(tensor: torch.Tensor) -> bool:
    order = strides.memory_order(tensor)
    return order != sorted(order) and strides.is_dense(tensor) and not sizes.is_empty(tensor.shape)


def _is_computed(node: Node) -> bool:
    return is_getitem(node) or chooses_parameters(node) or any(map(is_getitem, node.all_input_nodes))


def _is_channels_last(node: Node) -> bool:
    return any(map(strides.is_channels_last, tensors_of(node)))


def _mark_views_under(node: Node) -> None:
    """Make barriers of the node, and of the views between it and the tensor that owns the memory."""
    waiting = [node]
    while waiting:
        view = waiting.pop()
        mark_barrier(view, f"{name_of(node)} depends on its strides", replaceable=True)
        waiting += [source for source in view.all_input_nodes[:1] if effects.may_alias(source)]
