"""The dense form of a mixture of experts: some rows of the results of all experts, one below the other."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from exportslim.graph import sizes
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import arguments, dtype_of, name_of, rank_of, shape_of, source_of
from exportslim.graph.sizes import Shape, Size
from exportslim.ops.families import CATS

aten = torch.ops.aten


@dataclass(frozen=True)
class Pick:
    """``node`` is ``cat(parts).index_select(0, places)``, where all parts have the same shape.

    Attributes:
        has_zeros: Whether a row of zeros follows the parts, for the tokens that no expert takes.
    """

    node: Node
    parts: list[Node]
    places: Node
    has_zeros: bool

    @property
    def rows(self) -> Size:
        return shape_of(self.parts[0])[0]

    @property
    def count(self) -> Size:
        return shape_of(self.node)[0]


def picked(builder: Builder, parts: Sequence[Node], experts: Node, rows: Node, has_zeros: bool) -> Node:
    """Return ``parts[experts][rows]``, where the two indices broadcast.

    With ``has_zeros``, the expert after the last gives zeros.
    """
    call, (count, width) = builder.call, shape_of(parts[0])
    if has_zeros:
        is_taken = builder.cast(call(aten.lt.Scalar, experts, len(parts)), torch.int64)
        rows = call(aten.mul.Tensor, rows, is_taken)
        parts = [*parts, builder.constant(torch.zeros(1, width, dtype=dtype_of(parts[0])))]
    places = call(aten.add.Tensor, call(aten.mul.Scalar, experts, count), rows)
    result = call(aten.index_select.default, builder.cat(parts, 0), 0, flattened(builder, places))
    return builder.reshape(result, [*shape_of(places), width])


def numbered(builder: Builder, shape: Shape) -> Node:
    """Return a tensor that holds the flat position of each of its elements."""
    every = builder.call(aten.arange.start_step, 0, sizes.product(shape), 1, dtype=torch.int64)
    return builder.reshape(every, shape)


def flattened(builder: Builder, x: Node) -> Node:
    return builder.reshape(x, [sizes.product(shape_of(x))])


def may_pick(node: Node) -> bool:
    return name_of(node) == "index_select" and name_of(source_of(node)) in CATS


def pick_at(editor: Editor, node: Node) -> Pick | None:
    if not may_pick(node) or len((cat := source_of(node)).users) > 1:
        return None
    parts, places = list(arguments(cat)["tensors"]), arguments(node)["index"]
    if rank_of(cat) != 2 or rank_of(places) != 1 or any(arguments(x)["dim"] % 2 for x in (node, cat)):
        return None
    last = editor.constant(parts[-1])
    has_zeros = last is not None and len(last) == 1 and not (last.any() or last.signbit().any())
    parts = parts[: len(parts) - has_zeros]
    are_alike = all(
        sizes.same_shape(shape_of(part), shape_of(parts[0])) and dtype_of(part) == dtype_of(node)
        for part in parts
    )
    are_apart = len(set(parts)) == len(parts) > 1 and all(len(part.users) == 1 for part in parts)
    return Pick(node, parts, places, has_zeros) if are_alike and are_apart else None
