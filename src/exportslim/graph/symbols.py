"""Computing a symbolic size from a graph's inputs, so that it is defined before any use."""

import functools
import operator
from collections.abc import Callable, Collection
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from exportslim.graph import private, sizes
from exportslim.graph.nodes import placeholders, tensors_of, value_of

# By class name, since torch has its own versions of sympy's functions.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": torch.sym_min,
    "Max": torch.sym_max,
}


class Symbols:
    """The symbols that one graph's placeholders hold."""

    def __init__(self, graph: Graph):
        self._graph = graph
        self._sources: dict[sympy.Expr, tuple[Node, int | None]] = {}
        self._derived: dict[sympy.Expr, sympy.Expr] = {}
        for node in placeholders(graph):
            for dim, size in dynamic_sizes_of(node):
                expression = private.expression_of(size)
                self._sources.setdefault(expression, (node, dim))
                symbol = expression.as_coeff_Add()[1].as_coeff_Mul()[1]
                self._derived.setdefault(symbol, expression)

    def bind(self, node: Node) -> None:
        """Learn of a symbol that a node computes. Only later nodes may use it."""
        self._sources[private.expression_of(value_of(node))] = (node, None)

    def explain(self, node: Node, given: Collection[sympy.Expr] = ()) -> bool:
        """Whether every size of the node's results can be computed from the inputs and the given symbols."""
        return all(self.knows(size, given) for tensor in tensors_of(node) for size in tensor.shape)

    def knows(self, size: sizes.Size, given: Collection[sympy.Expr] = ()) -> bool:
        """Whether a size can be computed from the inputs and the given symbols."""
        return isinstance(size, int) or self.can_emit(private.expression_of(size), given)

    def can_emit(self, expression: sympy.Expr, given: Collection[sympy.Expr] = ()) -> bool:
        if expression.is_Integer or any(
            expression in known for known in (self._sources, self._derived, given)
        ):
            return True
        if expression.is_Pow:
            return bool(expression.exp.is_Integer and expression.exp > 0) and self.can_emit(
                expression.base, given
            )
        return type(expression).__name__ in _ARITHMETIC and all(
            self.can_emit(x, given) for x in expression.args
        )

    def emit(self, expression: sympy.Expr, call: Callable[..., Node]) -> int | Node:
        """Emit the nodes that compute an expression, through ``call(target, *args)``, and return the last."""
        if expression.is_Integer:
            return int(expression)
        if expression in self._sources or (expression.is_Symbol and expression not in self._derived):
            node, dim = self._sources.get(expression) or self._birthplace(expression)
            return node if dim is None else call(torch.ops.aten.sym_size.int, node, dim)
        if expression in self._derived:  # an input's size is scale * symbol + offset
            offset, scaled = self._derived[expression].as_coeff_Add()
            size = call(operator.sub, self.emit(self._derived[expression], call), int(offset))
            return call(operator.floordiv, size, int(scaled.as_coeff_Mul()[0]))
        if expression.is_Pow:
            target, terms = _ARITHMETIC["Mul"], [expression.base] * int(expression.exp)
        else:
            target, terms = _ARITHMETIC[type(expression).__name__], expression.args
        return functools.reduce(lambda a, b: call(target, a, b), [self.emit(term, call) for term in terms])

    def _birthplace(self, symbol: sympy.Expr) -> tuple[Node, int | None]:
        """Return where a size from data first shows. It is looked up anew, since nodes get replaced."""
        held = ((node, dim, size) for node in self._graph.nodes for dim, size in dynamic_sizes_of(node))
        return next((node, dim) for node, dim, size in held if private.expression_of(size) == symbol)


def positive_sizes_born_in(node: Node) -> list[sympy.Expr]:
    """Return the symbols that a node reads from data, of those that the program asserts to be positive."""
    held = (size for _, size in dynamic_sizes_of(node)) if node.meta.get("unbacked_bindings") else ()
    expressions = (private.expression_of(size) for size in held if sizes.at_most(1, size))
    return [expression for expression in expressions if expression.is_Symbol]


def dynamic_sizes_of(node: Node) -> list[tuple[int | None, torch.SymInt]]:
    """Return those of a tensor with their axes, or the node's own value with None."""
    value = value_of(node)
    held = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
    return [(dim, size) for dim, size in held if isinstance(size, torch.SymInt) and not sizes.is_static(size)]
