"""Splitting a product with a stack of weights into a layer for each expert, and a pick of their rows.

grouped_mm(x, weights, ends)    ->    cat([x @ w for w in weights]).index_select(0, places)
x @ weights[chosen]             ->    the same, at other places
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch.fx import Node

from exportslim.analysis.axes import site_with_rule
from exportslim.driver.cleanup import erase_unused
from exportslim.graph import sizes
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import arguments, dtype_of, name_of, rank_of, shape_of, source_of
from exportslim.lowering.experts.picks import flattened, numbered, picked
from exportslim.lowering.experts.stacks import Stack, index_of_lookup, stack_behind
from exportslim.lowering.legalize.rules.experts import GROUPED_PRODUCTS
from exportslim.ops import effects
from exportslim.ops.rule import Label
from exportslim.ops.sites import Port

aten = torch.ops.aten

_PRODUCTS = ("einsum", "matmul", "bmm", "mm")
_FEWEST_WEIGHTS = 1024  # A smaller matrix is gathered in less time than a call of the delegate takes.


@dataclass(frozen=True)
class _Product:
    node: Node
    stack: Stack


@dataclass(frozen=True)
class _Gathered(_Product):
    """A product that sums over the axis ``inner`` of each gathered matrix, and keeps ``column``."""

    weights: Port
    x: Port
    result: Port
    inner: Label
    column: Label


_P = TypeVar("_P", bound=_Product)


def is_grouped(node: Node) -> bool:
    return name_of(node) in GROUPED_PRODUCTS


def looks_up_matrices(node: Node) -> bool:
    return index_of_lookup(node) is not None and dtype_of(source_of(node)).is_floating_point


def split_grouped(editor: Editor) -> None:
    found = [_grouped(editor, node) for node in editor.nodes() if is_grouped(node)]
    for product in _sole_readers([each for each in found if each]):
        _replace(editor, product, _by_groups(Builder(editor, product.node), product))


def gathered_in(editor: Editor) -> list[_Gathered]:
    found = [_gathered(editor, node) for node in editor.nodes() if name_of(node) in _PRODUCTS]
    return _sole_readers([each for each in found if each])


def split_gathered(editor: Editor) -> None:
    """The program must be functional, since the chosen experts are now read later."""
    for node in [product.node for product in gathered_in(editor)]:
        product = _gathered(editor, node)  # An operand may be a product that was replaced since.
        assert product
        _replace(editor, product, _by_choices(Builder(editor, node), product))


def _sole_readers(products: list[_P]) -> list[_P]:
    """Return the products whose stack nothing else reads. Otherwise the file would hold it twice."""
    replaced = {node for product in products for node in (product.node, *product.stack.path)}
    return [
        product
        for product in products
        if all(
            user in replaced or effects.is_metadata_check(user)
            for node in product.stack.path
            for user in node.users
        )
    ]


def _replace(editor: Editor, product: _Product, result: Node) -> None:
    editor.replace(product.node, result)
    editor.erase(product.node)
    checks = [user for node in product.stack.path for user in node.users if effects.is_metadata_check(user)]
    erase_unused(editor, [*product.stack.path, *checks])


# ---- grouped products


def _grouped(editor: Editor, node: Node) -> _Product | None:
    x, weights, ends, *options = arguments(node).values()
    is_plain = ends is not None and all(option in (None, dtype_of(x)) for option in options)
    stack = stack_behind(editor, weights) if is_plain and rank_of(x) == 2 else None
    return _Product(node, stack) if stack and not stack.chosen and not sizes.is_empty(shape_of(x)) else None


def _by_groups(builder: Builder, product: _Product) -> Node:
    """A row's group is the number of groups that end at or before it."""
    (x, _, ends, *_), call = arguments(product.node).values(), builder.call
    count = shape_of(x)[0]
    ends = call(aten.clamp.default, builder.cast(ends, torch.int64), 0, count)
    zeros = call(aten.full.default, [count + 1], 0, dtype=torch.int64)
    ones = builder.constant(torch.ones(len(product.stack.matrices), dtype=torch.int64))
    ended = call(aten.cumsum.default, call(aten.scatter_add.default, zeros, 0, ends, ones), 0)
    parts = product.stack.products_with(builder, x, is_transposed=False)
    groups = call(aten.slice.Tensor, ended, 0, 0, -1)
    return picked(builder, parts, groups, numbered(builder, [count]), has_zeros=True)


# ---- products with gathered weights


def _gathered(editor: Editor, node: Node) -> _Gathered | None:
    if (site := site_with_rule(node)) is None or len(site.inputs) != 2:
        return None
    (result,) = site.outputs
    for weights, x in (site.inputs, site.inputs[::-1]):
        stack = stack_behind(editor, weights.node)
        if not (stack and stack.chosen) or stack.matrices[0].numel() < _FEWEST_WEIGHTS:
            continue
        for inner, column in (weights.own_labels[-2:], weights.own_labels[-2:][::-1]):
            is_summed = inner not in result.own_labels and _extents(weights, inner) == _extents(x, inner)
            is_kept = column in result.own_labels and column not in x.own_labels
            if is_summed and is_kept and dtype_of(x.node) == dtype_of(weights.node) == dtype_of(node):
                return _Gathered(node, stack, weights, x, result, inner, column)
    return None


def _by_choices(builder: Builder, product: _Gathered) -> Node:
    stack, weights, x, inner, column = (
        product.stack,
        product.weights,
        product.x,
        product.inner,
        product.column,
    )
    assert stack.chosen
    own = [label for label in x.own_labels if label != inner]
    kept = [label for label in product.result.own_labels if label != column]
    order = list(dict.fromkeys([*kept, *weights.own_labels[:-2], *own]))

    rows = builder.permute(x.node, [x.own_labels.index(label) for label in (*own, inner)])
    *shape, depth = shape_of(rows)
    matrix = builder.reshape(rows, [sizes.product(shape), depth])
    parts = stack.products_with(builder, matrix, is_transposed=weights.own_labels[-1] == inner)
    # The lookup wraps a negative index, and fails on one that is out of range.
    every = builder.constant(torch.arange(len(parts)))
    experts = builder.call(aten.index.Tensor, every, [flattened(builder, stack.chosen)])
    experts = _aligned(builder, builder.reshape(experts, weights.shape[:-2]), weights.own_labels[:-2], order)
    result = picked(builder, parts, experts, _aligned(builder, numbered(builder, shape), own, order), False)
    if summed := list(range(len(kept), len(order))):
        result = builder.call(aten.sum.dim_IntList, result, summed)
    return builder.permute(result, [[*kept, column].index(label) for label in product.result.own_labels])


def _aligned(builder: Builder, x: Node, labels: Sequence[Label], order: Sequence[Label]) -> Node:
    """Return a tensor with its axes in an order, and an axis of size one for each label that it lacks."""
    moved = builder.permute(x, [labels.index(label) for label in order if label in labels])
    extents = dict(zip(labels, shape_of(x), strict=True))
    return builder.reshape(moved, [extents.get(label, 1) for label in order])


def _extents(port: Port, label: Label) -> list[object]:
    return [sizes.key(port.shape[dim]) for dim in port.dims(label)]
