"""Letting ExecuTorch order the axes of a tensor whose inner sizes depend on data."""

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.fx.passes.infra.pass_base import PassResult

from exportslim.graph import private
from exportslim.graph.nodes import (
    tensors_of,
    value_of,
)

aten = torch.ops.aten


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
