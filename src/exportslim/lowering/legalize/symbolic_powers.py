"""Powers of dynamic sizes, for which the runtime has no operator.

x.view(n ** 2)     ->    x.view(n * n)
x / n ** 0.5       ->    x / scalar_tensor(n) ** 0.5
"""

import functools
import operator
from typing import Any

import torch
from torch.fx import Node

from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import dtype_of, is_tensor, name_of, operator_of, source_of

aten = torch.ops.aten

_ON_TENSORS: dict[Any, Any] = {
    operator.add: aten.add.Tensor,
    operator.sub: aten.sub.Tensor,
    operator.mul: aten.mul.Tensor,
    operator.truediv: aten.div.Tensor,
    operator.pow: aten.pow.Tensor_Tensor,
}
_ARITHMETIC = {name: getattr(aten, name).Tensor for name in ("add", "sub", "mul", "div")}


def replace_symbolic_powers(editor: Editor) -> bool:
    """Return whether there was any. A power that anything but arithmetic reads stays."""
    graph, tensors = editor.module.graph, dict[Node, Node]()
    is_changed = False
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        builder, reads_one = Builder(editor, node), not tensors.keys().isdisjoint(node.all_input_nodes)
        if node.target is operator.pow and isinstance(exponent := node.args[1], int) and exponent > 0:
            product = functools.reduce(
                functools.partial(builder.call, operator.mul), [node.args[0]] * exponent
            )
            node.replace_all_uses_with(product)
            editor.erase(node)
        elif _is_root(node):
            tensors[node] = builder.call(aten.sqrt.default, _as_tensor(builder, node.args[0], tensors))
        elif node.target is operator.pow or (reads_one and node.target in _ON_TENSORS):
            operands = [_as_tensor(builder, x, tensors) for x in node.args]
            tensors[node] = builder.call(_ON_TENSORS[node.target], *operands)
        elif reads_one and is_tensor(node) and name_of(node) in _ARITHMETIC and not node.kwargs:
            operands = [builder.cast(tensors[x], dtype_of(node)) if x in tensors else x for x in node.args]
            editor.replace(node, builder.call(_ARITHMETIC[name_of(node)], *operands))
            editor.erase(node)
        elif reads_one and name_of(node) == "scalar_tensor":
            editor.replace(node, builder.cast(tensors[source_of(node)], dtype_of(node)))
            editor.erase(node)
        else:
            continue
        is_changed = True
    for number in reversed(tensors):
        if not number.users:
            editor.erase(number)
    return is_changed


def _is_root(node: Node) -> bool:
    return not operator_of(node) and getattr(node.target, "__name__", "").lstrip("_") == "sym_sqrt"


def _as_tensor(builder: Builder, number: Any, tensors: dict[Node, Node]) -> Node:
    """In double precision, as Python computes."""
    if number in tensors:
        return tensors[number]
    if not isinstance(number, Node):
        return builder.constant(torch.tensor(number, dtype=torch.float64))
    return builder.call(aten.scalar_tensor.default, number, dtype=torch.float64)
