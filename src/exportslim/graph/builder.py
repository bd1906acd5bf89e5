"""Emitting nodes. Passes say what to compute; the builder emits it in the graph's dialect."""

import operator
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from exportslim.graph import private, sizes
from exportslim.graph.copying import attach, copy_module
from exportslim.graph.dialect import Dialect
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import (
    attribute_of,
    call_with,
    dtype_of,
    placeholders,
    rank_of,
    returned,
    shape_of,
    value_of,
)
from exportslim.graph.sizes import Shape
from exportslim.graph.source_calls import no_source_call
from exportslim.graph.spans import Grid, Region, Span, cutting_order

aten = torch.ops.aten

# What stays true of any node that does part of another's job.
_INHERITED = ("stack_trace", "nn_module_stack", "from_node", "debug_handle", "custom")
_DESCRIBE_THE_VALUE = ("val", "tensor_meta", "example_value", "spec", "unbacked_bindings")


def provenance_of(node: Node) -> dict[str, Any]:
    """Return the metadata for a new node that does part of this one's job."""
    return {key: node.meta[key] for key in _INHERITED if key in node.meta} | no_source_call()


class Builder:
    """Inserts nodes before one node. They take their provenance from ``origin``, by default that node."""

    def __init__(self, editor: Editor, before: Node, origin: Node | None = None):
        self.editor, self.before = editor, before
        self.origin = origin or before
        self.created: list[Node] = []

    # ---- any operator

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        """Emit and return a call of an ATen operator, or of a Python one on sizes."""
        if target is not aten.sym_size.int:
            target = self.editor.dialect.overload_for(target)
        return self._emit(target, args, kwargs, provenance_of(self.origin))

    def rebuild(self, node: Node, changes: Mapping[str, Any]) -> Node:
        """Return the same call as ``node``, with all its metadata, on other arguments."""
        meta = {key: value for key, value in node.meta.items() if key not in _DESCRIBE_THE_VALUE}
        if node.kwargs.get("dim_order") is not None and "self" in changes:  # it lists every axis
            changes = {**changes, "dim_order": list(range(rank_of(changes["self"])))}
        return self._emit(node.target, *call_with(node, changes), meta)

    def _emit(self, target: Any, args: tuple, kwargs: dict[str, Any], meta: dict[str, Any]) -> Node:
        args, kwargs = map_aggregate((args, kwargs), self.size)
        value = self.editor.evaluate(target, args, kwargs)
        with self.before.graph.inserting_before(self.before):
            node = self.before.graph.call_function(target, tuple(args), dict(kwargs))
        node.meta.update(meta, val=value)
        self.created.append(node)
        return node

    def size(self, value: Any) -> Any:
        """Return a symbolic size as a node; anything else as it is."""
        if not isinstance(value, torch.SymInt):
            return value
        return self.editor.symbols(self.before.graph).emit(private.expression_of(value), self.call)

    def result(self, node: Node, index: int) -> Node:
        many = isinstance(value_of(node), list | tuple)
        return self.call(operator.getitem, node, index) if many else node

    def constant(self, tensor: torch.Tensor, like: Node | None = None) -> Node:
        """Return a new constant. It keeps the tags of the weight ``like`` that it is made from."""
        # Quantization overwrites a convolution's weight and bias, so in ATen no two may share one.
        exclusive = like is not None and self.editor.dialect is Dialect.ATEN
        node = self.editor.add_constant(tensor, self.before.graph, exclusive)
        if like is not None and "custom" in (meta := self.editor.outermost(like).meta):
            self.editor.outermost(node).meta.setdefault("custom", meta["custom"])
        return node

    def scalar(self, value: float, like: Node) -> Node:
        """Return a number as a tensor operand, which is how backends want it."""
        return self.constant(torch.tensor(value, dtype=dtype_of(like)))

    def select(self, values: Node, mask: Node, like: torch.Tensor) -> Node:
        """Return the values where a mask is true. Their number keeps the symbol that ``origin`` gave it."""
        graph, target = self.before.graph, self.editor.dialect.overload_for(aten.masked_select.default)
        with graph.inserting_before(self.before):
            node = graph.call_function(target, (values, mask))
        # The last two steps of a path lead from a tensor to its length.
        bindings = {symbol: path[-2:] for symbol, path in self.origin.meta["unbacked_bindings"].items()}
        node.meta = self.origin.meta | {"val": like, "unbacked_bindings": bindings}
        return node

    def copy(self, node: Node, operands: Mapping[Node, Any]) -> Node:
        """Return a node of another graph, on what stands for its operands here."""
        with self.before.graph.inserting_before(self.before):
            copied = self.before.graph.node_copy(node, operands.__getitem__)
        if "nn_module_stack" in self.origin.meta:
            copied.meta.setdefault("nn_module_stack", self.origin.meta["nn_module_stack"])
        self.editor.stale.add(copied)
        self.created.append(copied)
        return copied

    def inline(self, body: GraphModule, operands: Sequence[Any]) -> list[Any]:
        """Copy a body's nodes here, and return what it returns."""
        owner = self.before.graph.owning_module
        assert isinstance(owner, GraphModule)
        copies = dict(zip(placeholders(body.graph), operands, strict=True))
        for node in body.graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            if node.op == "get_attr" and (tensor := self.editor.constant(node)) is not None:
                copies[node] = self.constant(tensor)
                continue
            copies[node] = copied = self.copy(node, copies)
            if node.op == "get_attr":
                value = attribute_of(node)
                value = copy_module(value) if isinstance(value, GraphModule) else value
                copied.target = attach(owner, str(node.target), value)
        self.editor.adopt_bodies(owner)
        return [copies[item] if isinstance(item, Node) else item for item in returned(body.graph)]

    # ---- movement; each returns its operand where there is nothing to do

    def reshape(self, x: Node, shape: Shape) -> Node:
        for step in sizes.reshape_steps(shape_of(x), shape):
            step = [sizes.simplified(size) for size in step]
            if sum(not isinstance(size, int) for size in step) == 1 and not sizes.is_empty(step):
                step = [size if isinstance(size, int) else -1 for size in step]  # needs no size node
            x = self.call(aten.reshape.default, x, step)
        return x

    def permute(self, x: Node, order: Sequence[int]) -> Node:
        shape = shape_of(x)
        moved = [dim for dim in order if not sizes.is_one(shape[dim])]
        if moved == sorted(moved):
            return self.reshape(x, [shape[dim] for dim in order])
        return self.call(aten.permute.default, x, list(order))

    def transpose(self, x: Node) -> Node:
        """Return ``x`` with its last two axes swapped."""
        *batch, rows, columns = range(rank_of(x))
        return self.permute(x, [*batch, columns, rows])

    def expand(self, x: Node, shape: Shape) -> Node:
        if sizes.same_shape(shape_of(x), shape):
            return x
        return self.call(aten.expand.default, x, [sizes.simplified(size) for size in shape])

    def slice(self, x: Node, dim: int, span: Span) -> Node:
        extent = shape_of(x)[dim]
        if span.covers(extent):
            return x
        if not sizes.is_static(span.step):  # no backend takes a dynamic step, so the rows are unflattened
            before, after = shape_of(x)[:dim], shape_of(x)[dim + 1 :]
            rows = self.reshape(x, [*before, span.count, span.step, *after])
            return self.reshape(self.slice(rows, dim + 1, Span(span.start, 1)), [*before, span.count, *after])
        start, stop = span.start, sizes.simplified(span.last + 1)
        if not sizes.is_static(extent):
            # Bounds counted from the end need no size node.
            if sizes.is_static(back := sizes.simplified(start - extent)) and back < 0:
                start = back
            if not span.is_linear:
                stop = sys.maxsize  # only a span that runs to the end is ever like this
            elif sizes.is_static(back := sizes.simplified(stop - extent)):
                stop = back or sys.maxsize
        return self.call(aten.slice.Tensor, x, dim, start, stop, *([span.step] if span.step != 1 else []))

    def crop(self, x: Node, box: Region) -> Node:
        for dim in cutting_order(box, shape_of(x)):
            part = box[dim]
            x = self._slice_factors(x, dim, part) if isinstance(part, Grid) else self.slice(x, dim, part)
        return x

    def _slice_factors(self, x: Node, dim: int, grid: Grid) -> Node:
        shape = shape_of(x)
        unmerged, box = grid.unmerged(shape, dim)
        shape[dim] = grid.count
        return self.reshape(self.crop(self.reshape(x, unmerged), box), shape)

    def cat(self, parts: Sequence[Node], dim: int) -> Node:
        return parts[0] if len(parts) == 1 else self.call(aten.cat.default, list(parts), dim)

    def clone(self, x: Node, keep_format: bool = False) -> Node:
        """Return a copy, contiguous unless it keeps the operand's format."""
        if self.editor.dialect is Dialect.EDGE and self.editor.copies_name_dim_order:
            order = value_of(x).dim_order() if keep_format else range(rank_of(x))
            return self.call(torch.ops.dim_order_ops._clone_dim_order.default, x, dim_order=list(order))
        if keep_format:
            return self.call(aten.clone.default, x)
        return self.call(aten.clone.default, x, memory_format=torch.contiguous_format)

    # ---- arithmetic that the dialects decompose differently

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        if self.editor.dialect is Dialect.EDGE and self.editor.copies_name_dim_order:
            order = list(range(rank_of(x)))
            return self.call(
                torch.ops.dim_order_ops._to_dim_order_copy.default, x, dtype=dtype, dim_order=order
            )
        return self.call(aten._to_copy.default, x, dtype=dtype)

    def matmul(self, a: Node, b: Node) -> Node:
        """Return the product of two stacks of matrices with the same leading axes."""
        if self.editor.dialect is Dialect.ATEN:
            return self.call(aten.matmul.default, a, b)
        *batch, rows, inner = shape_of(a)
        count, columns = sizes.product(batch), shape_of(b)[-1]
        a, b = self.reshape(a, [count, rows, inner]), self.reshape(b, [count, inner, columns])
        return self.reshape(self.call(aten.bmm.default, a, b), [*batch, rows, columns])

    def softmax(self, x: Node, dim: int) -> Node:
        if self.editor.dialect is Dialect.ATEN:
            return self.call(aten.softmax.int, x, dim)
        return self.call(aten._softmax.default, x, dim, False)
