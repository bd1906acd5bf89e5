"""Passing Python numbers in and out of bodies as tensors.

ExecuTorch can neither emit a call that returns a number nor retrace a delegate that takes one.

    i, x = while_loop(test, body, (0, x))    ->    t, x = while_loop(test, body, (tensor(0), x))
                                                   i = t.item()

A size travels as the length of a tensor, so that the body still knows which symbol it is.
"""

from typing import Any

import torch
from torch.fx import Node

from exportslim.graph import private, sizes
from exportslim.graph.builder import Builder
from exportslim.graph.control_flow import Flow, Role
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import Use, output_node, results_of, returned, tensors_of, value_of

aten = torch.ops.aten

_DTYPES = {
    (bool, torch.SymBool): torch.bool,
    (int, torch.SymInt): torch.int64,
    (float, torch.SymFloat): torch.float64,
}


def pass_numbers_as_tensors(editor: Editor, flow: Flow) -> None:
    _box_operands(editor, flow)
    for body in flow.bodies:
        output = output_node(body.graph)
        builder = Builder(editor, output, flow.call)
        output.args = (tuple(_boxed(builder, item) for item in returned(body.graph)),)
    for getitem in results_of(flow.call).values():
        if _dtype_for(getitem):
            _unbox(editor, getitem)
    flow.call.meta["val"] = [_boxed_value(editor, value) for value in value_of(flow.call)]
    if bindings := flow.call.meta.get("unbacked_bindings"):
        # A path of one step leads to a whole result, which ``item`` now binds.
        flow.call.meta["unbacked_bindings"] = {name: path for name, path in bindings.items() if len(path) > 1}


def _box_operands(editor: Editor, flow: Flow) -> None:
    builder = Builder(editor, flow.call)
    if not flow.convention.is_loop:
        predicate = Use(flow.call, (0, None))
        predicate.assign(_boxed(builder, predicate.value))
    for operand in flow.operands:
        if not _dtype_for(number := operand.use.value):
            continue
        if operand.role is Role.INVARIANT and _is_size(number):
            operand.use.assign(builder.call(aten.full.default, [number], False, dtype=torch.bool))
            for inside in operand.inside:
                _read_through(inside, value_of(operand.use.value), aten.sym_size.int, 0)
        else:
            operand.use.assign(_boxed(builder, number))
            for inside in operand.inside:
                _unbox(editor, inside)


def _is_size(item: Any) -> bool:
    """Whether a number follows from the sizes of tensors, so that one of that length can be planned."""
    if not isinstance(number := value_of(item), torch.SymInt) or not sizes.at_most(0, number):
        return False
    extents: list[sizes.Size] = [
        size for node in item.graph.nodes for tensor in tensors_of(node) for size in tensor.shape
    ]
    known = [private.expression_of(size).free_symbols for size in extents if isinstance(size, torch.SymInt)]
    return private.expression_of(number).free_symbols <= set().union(*known)


def _dtype_for(item: Any) -> torch.dtype | None:
    return next((dtype for kinds, dtype in _DTYPES.items() if isinstance(value_of(item), kinds)), None)


def _boxed(builder: Builder, item: Any) -> Any:
    dtype = _dtype_for(item)
    return builder.call(aten.scalar_tensor.default, item, dtype=dtype) if dtype else item


def _boxed_value(editor: Editor, value: Any) -> Any:
    dtype = _dtype_for(value)
    return editor.blank(torch.empty((), dtype=dtype), ()) if dtype else value


def _unbox(editor: Editor, node: Node) -> None:
    number = value_of(node)
    item = _read_through(node, _boxed_value(editor, number), aten._local_scalar_dense.default)
    if item and isinstance(number, torch.SymInt) and (symbol := private.expression_of(number)).is_Symbol:
        item.meta["unbacked_bindings"] = {symbol: ()}


def _read_through(node: Node, tensor: torch.Tensor, reader: Any, *args: Any) -> Node | None:
    """Make a node hold a tensor. Its users get their number from ``reader``, under the same symbol."""
    number, node.meta["val"] = value_of(node), tensor
    if not node.users:
        return None
    follower = node.next
    while follower.op == "placeholder":
        follower = follower.next
    with node.graph.inserting_before(follower):
        read = node.graph.call_function(reader, (node, *args))
    node.replace_all_uses_with(read, delete_user_cb=lambda user: user is not read)
    read.meta["val"] = number
    return read
