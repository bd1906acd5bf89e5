"""Tensors whose size depends on data, in the forms that ExecuTorch gets right."""

import functools
from collections.abc import Callable

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.fx.passes.infra.pass_base import PassResult

from exportslim.graph import private, sizes
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import (
    is_getitem,
    is_tensor,
    operator_of,
    rank_of,
    results_of,
    shape_of,
    source_of,
    tensors_of,
    value_of,
)
from exportslim.ops import effects

aten = torch.ops.aten

_NONZERO = (aten.nonzero.default, aten.argwhere.default, aten.nonzero_numpy.default, aten.where.default)


def replace_nonzero(editor: Editor, keeps: Callable[[Node], bool]) -> bool:
    """Select flat positions and unravel them, in place of ``nonzero``. Return whether there was any.

    Its kernel writes row by row, but export records its result as lying column by column, and the runtime
    reads it so.
    """
    graph = editor.module.graph
    calls = [node for node in graph.nodes if operator_of(node) in _NONZERO and not keeps(node)]
    calls = [call for call in calls if effects.binds_a_symbol(call) and rank_of(source_of(call))]
    for call in calls:
        builder = Builder(editor, call)
        columns = _unravelled(builder, _flat_positions(builder, call), shape_of(source_of(call)))
        if is_tensor(call):
            columns = [_side_by_side(builder, columns)]
        for index, result in results_of(call).items():
            editor.replace(result, columns[index])
            if result is not call:
                editor.erase(result)
        editor.erase(call)
    for node in graph.nodes if calls else ():
        is_call = operator_of(node) or is_getitem(node)
        if node in editor.stale and is_call and tensors_of(node) and not effects.binds_a_symbol(node):
            node.target = aten.reshape.default if node.target is aten.view.default else node.target
            editor.set_value(node, editor.evaluate(node.target, node.args, node.kwargs))
    return bool(calls)


def _flat_positions(builder: Builder, call: Node) -> Node:
    """Return a selection that binds the symbol which the call gave its length."""
    editor, x, example = builder.editor, source_of(call), tensors_of(call)[0]
    count = sizes.product(shape_of(x))
    mask = builder.reshape(builder.call(aten.ne.Scalar, x, 0), [count])
    operands = builder.call(aten.arange.start_step, 0, count), mask
    with call.graph.inserting_before(call):
        selected = call.graph.call_function(editor.dialect.overload_for(aten.masked_select.default), operands)
    bindings = {symbol: path[-2:] for symbol, path in call.meta["unbacked_bindings"].items()}  # .size()[0]
    selected.meta = call.meta | {
        "val": editor.blank(example, example.shape[:1]),
        "unbacked_bindings": bindings,
    }
    return selected


def _unravelled(builder: Builder, positions: Node, shape: sizes.Shape) -> list[Node]:
    columns = []
    for size in reversed(shape[1:]):
        columns.append(builder.call(aten.remainder.Scalar, positions, size))
        positions = builder.call(aten.div.Scalar_mode, positions, size, rounding_mode="floor")
    return [positions, *reversed(columns)]


def _side_by_side(builder: Builder, columns: list[Node]) -> Node:
    """Return vectors as the columns of a matrix. On ExecuTorch 1.4, ``cat`` drops those that are empty."""
    units = torch.eye(len(columns), dtype=torch.int64)
    terms = [
        builder.call(
            aten.mul.Tensor, builder.call(aten.reshape.default, each, [-1, 1]), builder.constant(unit)
        )
        for each, unit in zip(columns, units, strict=True)
    ]
    return functools.reduce(lambda a, b: builder.call(aten.add.Tensor, a, b), terms)


def assume_inner_sizes_are_positive(module: GraphModule) -> PassResult:
    """ExecuTorch orders axes by their strides, and cannot tell whether a stride that may be 0 is below 1.

    The assumptions are assertions, which it drops before it emits. At run time a size may still be 0.
    """
    for body in (each for each in module.modules() if isinstance(each, GraphModule)):
        inner = [size for node in body.graph.nodes for x in tensors_of(node) for size in x.shape[1:]]
        doubtful = set(free_unbacked_symbols([size for size in inner if not statically_known_true(size > 0)]))
        for node in list(body.graph.nodes) if doubtful else ():
            with body.graph.inserting_before(node.next):
                for size in _first_holders(node, doubtful):
                    body.graph.call_function(aten.sym_constrain_range.default, (size,), {"min": 1})
        body.recompile()
    return PassResult(module, True)


def _first_holders(node: Node, symbols: set[object]) -> list[Node]:
    """Return a node for each of the symbols that this one is or has as a size, and take those off the set."""
    value, holders = value_of(node), []
    held = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
    for dim, size in held:
        if isinstance(size, torch.SymInt) and (symbol := private.expression_of(size)) in symbols:
            symbols.remove(symbol)
            holders.append(node if dim is None else node.graph.call_function(aten.sym_size.int, (node, dim)))
            holders[-1].meta["val"] = size
    return holders
