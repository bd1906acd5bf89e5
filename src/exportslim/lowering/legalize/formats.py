"""Making every tensor inside a program contiguous.

    y = conv(x_channels_last)    ->    y = conv(x_channels_last.contiguous()).contiguous(channels_last)

Few kernels read another dim order right. So a format is converted once where it enters, and once where
a caller sees it. A backend that wants channels-last finds those two copies, and cancels them.
"""

from typing import Any

import torch
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from exportslim.errors import InputError
from exportslim.graph import sizes, strides
from exportslim.graph.builder import Builder
from exportslim.graph.dialect import Dialect
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import (
    Use,
    is_getitem,
    is_tensor,
    name_of,
    operands_of,
    operator_of,
    output_node,
    results_of,
    returned,
    shape_of,
    source_of,
    tensors_of,
    value_of,
)
from exportslim.ops import effects
from exportslim.ops.families import PERMUTES, is_reshape

aten = torch.ops.aten

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def make_contiguous(editor: Editor) -> None:
    graph = editor.module.graph
    formats = _formats_of_results(editor)
    for node in list(graph.nodes):
        if _enters(node) and node.users and not _is_in_order(value_of(node)):
            _convert_on_entry(editor, node)
        elif operator_of(node) and (node in editor.stale or _asks_for_a_format(node)):
            _run_on_contiguous(editor, node)
        elif node in editor.stale:
            editor.refresh(node)
    output = output_node(graph)
    for index, memory_format in formats.items():
        use = Use(output, (0, index))
        if memory_format is not torch.contiguous_format or not strides.is_contiguous(value_of(use.value)):
            builder = Builder(editor, output, use.value)
            editor.rewire(use, _in_format(builder, use.value, memory_format))


def read_in_default_order(editor: Editor) -> bool:
    """Copy into the default dim order around each call of an edge program whose kernel needs it.

    What a delegate or the caller sees stays as it is. Return whether there was any such call.
    """
    for node in filter(editor.stale.__contains__, editor.module.graph.nodes):
        editor.refresh(node)
    calls = [node for node in editor.module.graph.nodes if _misreads_its_order(node)]
    if not calls or not editor.copies_name_dim_order:
        return False
    for node in calls:
        for use, operand in list(operands_of(node)):
            if not _is_in_order(value_of(operand)):
                editor.rewire(use, Builder(editor, node).clone(operand))
        if effects.binds_a_symbol(node):
            continue
        orders = {result: value_of(result) for result in results_of(node).values() if is_tensor(result)}
        editor.refresh(node)
        for result, before in orders.items():
            if result is not node:
                editor.refresh(result)
            if not _is_in_order(before):
                copy = torch.ops.dim_order_ops._clone_dim_order.default
                order = strides.order_of_all_axes(before)
                editor.replace(result, Builder(editor, result.next, node).call(copy, result, dim_order=order))
    return True


def _misreads_its_order(node: Node) -> bool:
    """Only copies, and elementwise calls on tensors that all have one layout, take any dim order."""
    operator, operands = operator_of(node), [value_of(x) for _, x in operands_of(node)]
    if (
        not operator
        or operator.namespace != "aten"
        or not tensors_of(node)
        or all(map(_is_in_order, operands))
    ):
        return False
    if name_of(node) == "view" and all(user.op != "output" for user in node.users):
        return not strides.is_contiguous(operands[0])  # It needs no kernel, and only the bytes' order counts.
    layouts = {tuple(map(sizes.key, (*x.shape, *x.stride()))) for x in (*operands, *tensors_of(node))}
    is_elementwise = torch.Tag.pointwise in operator.tags and len(layouts) == 1
    return not is_elementwise and not effects.written_by(node)


def _enters(node: Node) -> bool:
    """Whether the node is an input, or the result of a branch or a loop."""
    is_given = node.op == "placeholder" or (is_getitem(node) and not operator_of(source_of(node)))
    return is_given and is_tensor(node)


def _is_in_order(tensor: torch.Tensor) -> bool:
    """The runtime sorts all axes by their strides, those of length one too."""
    steps = list(map(sizes.hint, tensor.stride()))
    return steps == sorted(steps, reverse=True) or sizes.is_empty(tensor.shape)


def _is_transposed(tensor: torch.Tensor) -> bool:
    return not _is_in_order(tensor) and not strides.is_channels_last(tensor)


def _asks_for_a_format(node: Node) -> bool:
    order = node.kwargs.get("dim_order")
    is_reordered = isinstance(order, list | tuple) and list(order) != sorted(order)
    return is_reordered or node.kwargs.get("memory_format") in _CHANNELS_LAST.values()


def _formats_of_results(editor: Editor) -> dict[int, torch.memory_format]:
    """A result is channels-last if it was given or asked for so, and not if it is only permuted."""
    formatted: set[Node] = set()
    for node in editor.module.graph.nodes:
        is_reached = (
            _enters(node) or _asks_for_a_format(node) or not formatted.isdisjoint(node.all_input_nodes)
        )
        if (
            is_reached
            and name_of(node) not in PERMUTES
            and any(map(strides.is_channels_last, tensors_of(node)))
        ):
            formatted.add(node)
    inputs = {node.name: node for node in editor.module.graph.find_nodes(op="placeholder")}
    formats = {}
    for index, (spec, result) in enumerate(
        zip(editor.output_specs, returned(editor.module.graph), strict=True)
    ):
        if is_tensor(result) and result.op != "placeholder":
            like = (
                result
                if spec.kind is OutputKind.USER_OUTPUT
                else inputs.get(editor.written_input(spec) or "")
            )
            if spec.kind is OutputKind.USER_INPUT_MUTATION and like and _is_transposed(value_of(like)):
                raise InputError(
                    f"The program writes to the input {like.name}, whose example is transposed in memory. "
                    "The runtime cannot write so: export it with a contiguous or channels-last example."
                )
            rank = value_of(result).dim()
            formats[index] = _CHANNELS_LAST[rank] if like in formatted else torch.contiguous_format
    return formats


def _convert_on_entry(editor: Editor, node: Node) -> None:
    readers = [user for user in node.users if user.op != "output"]
    if not readers:
        return
    builder = Builder(editor, min(readers))
    constant = editor.constant(node)
    converted = builder.clone(node) if constant is None else builder.constant(constant, like=node)
    for reader in readers:
        reader.replace_input_with(node, converted)
    editor.stale.update(readers)


def _run_on_contiguous(editor: Editor, node: Node) -> None:
    if _asks_for_a_format(node):
        name = "dim_order" if "dim_order" in node.kwargs else "memory_format"
        node.update_kwarg(
            name, list(range(value_of(node).dim())) if name == "dim_order" else torch.contiguous_format
        )
    if name_of(node) == "_assert_tensor_metadata":
        node.args, node.kwargs = node.args[:1], {}
    elif is_reshape(node) and node.target is operator_of(node):
        builder = Builder(editor, node)
        shape: Any = node.args[1] if name_of(node) in ("view", "_unsafe_view") else shape_of(node)
        node.target, node.args = aten.reshape.default, (node.args[0], [builder.size(size) for size in shape])
    elif node.target is aten.view.dtype and not strides.is_contiguous(value_of(source_of(node))):
        node.update_arg(0, Builder(editor, node).clone(source_of(node)))
    editor.refresh(node)


def _in_format(builder: Builder, x: Node, memory_format: torch.memory_format) -> Node:
    if memory_format is torch.contiguous_format:
        return builder.clone(x)
    if builder.editor.dialect is Dialect.EDGE and builder.editor.copies_name_dim_order:
        order = [0, *range(2, value_of(x).dim()), 1]
        return builder.call(torch.ops.dim_order_ops._clone_dim_order.default, x, dim_order=order)
    if memory_format is torch.channels_last_3d:  # ``to_edge`` knows no dim order for it
        return builder.clone(x)
    return builder.call(aten.clone.default, x, memory_format=memory_format)
