"""Storing a buffer as a list of rows, since the runtime writes in place only by one vector of indices.

cache[batch, :, positions] = k    ->    rows[((batch * H + arange(H)) * L + positions).flatten()] = k
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.driver.manager import PassManager
from exportslim.graph import sizes
from exportslim.graph.builder import Builder
from exportslim.graph.nodes import arguments, dtype_of, is_tensor, name_of, rank_of, shape_of, value_of
from exportslim.graph.spans import Span
from exportslim.lowering.state.storage.buffers import Buffer, with_forms

aten = torch.ops.aten


def with_state_in_rows(
    manager: PassManager, methods: Mapping[str, ExportedProgram]
) -> dict[str, ExportedProgram]:
    return with_forms(manager, methods, _choose)


def _choose(uses: list[Buffer]) -> "_InRows | None":
    updates = [update for buffer in uses for update in buffer.versions[1:]]
    depths = list(map(_indexed_axes, updates))
    if not all(depths) or all(name_of(x) == "index_put" and len(_indices_of(x)) == 1 for x in updates):
        return None
    return _InRows(shape_of(uses[0].node), max(depths))


def _indices_of(index_put: Node) -> dict[int, Node]:
    return {axis: index for axis, index in enumerate(arguments(index_put)["indices"]) if index is not None}


def _indexed_axes(update: Node) -> int:
    """Return how many leading axes it takes to name a row that the update writes whole, or 0 if none do."""
    args, shape = arguments(update), shape_of(update)
    if name_of(update) == "index_put" and not args["accumulate"]:
        indices = _indices_of(update)
        return (
            max(indices) + 1
            if all(dtype_of(x) in (torch.int32, torch.int64) for x in indices.values())
            else 0
        )
    if name_of(update) != "scatter" or "reduce" in args or not is_tensor(args.get("src")) or not shape:
        return 0
    index, depth = value_of(args["index"]), len(shape)
    while depth > args["dim"] % len(shape) + 1 and sizes.same(index.shape[depth - 1], shape[depth - 1]):
        if not sizes.same(index.stride(depth - 1), 0):  # so it may differ along the row
            break
        depth -= 1
    return depth if sizes.same_shape(index.shape, shape_of(args["src"])) else 0


@dataclass(frozen=True)
class _InRows:
    shape: list[int]
    depth: int  # the axes that are merged

    @property
    def _row(self) -> list[int]:
        return self.shape[self.depth :]

    def of_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.flatten(0, self.depth - 1)

    def of_node(self, builder: Builder, x: Node) -> Node:
        return builder.reshape(x, [math.prod(self.shape[: self.depth]), *self._row])

    def back(self, builder: Builder, stored: Node) -> Node:
        return builder.reshape(stored, self.shape)

    def updated(self, builder: Builder, update: Node, stored: Node) -> Node:
        is_scatter = name_of(update) == "scatter"
        offsets = (self._of_scatter if is_scatter else self._of_index_put)(builder, update)
        places = functools.reduce(functools.partial(builder.call, aten.add.Tensor), offsets)
        full, count = [*shape_of(places), *self._row], sizes.product(shape_of(places))
        values = arguments(update)["src" if is_scatter else "values"]
        values = builder.expand(
            builder.reshape(values, ([1] * len(full) + shape_of(values))[rank_of(values) :]), full
        )
        rows = builder.reshape(values, [count, *self._row])
        return builder.call(aten.index_put.default, stored, [builder.reshape(places, [count])], rows)

    def _offsets(self, builder: Builder, axis: int, index: Node | None = None) -> Node:
        """Return the rows before each position of an axis. A lookup wraps and checks its index."""
        every = builder.constant(
            torch.arange(self.shape[axis]) * math.prod(self.shape[axis + 1 : self.depth])
        )
        return every if index is None else builder.call(aten.index.Tensor, every, [index])

    def _of_index_put(self, builder: Builder, update: Node) -> list[Node]:
        """The indices' axes take the place of those that they index, or go first if those are apart."""
        indices = _indices_of(update)
        rank, free = max(map(rank_of, indices.values())), [d for d in range(self.depth) if d not in indices]
        ahead = min(indices) if max(indices) - min(indices) < len(indices) else 0
        offsets = []
        for axis in range(self.depth):
            x = self._offsets(builder, axis, indices.get(axis))
            place = ahead if axis in indices else free.index(axis)
            behind = len(free) - place if axis in indices else len(free) - place - 1 + rank * (place < ahead)
            offsets.append(builder.reshape(x, [*shape_of(x), *[1] * behind]))
        return offsets

    def _of_scatter(self, builder: Builder, update: Node) -> list[Node]:
        args = arguments(update)
        extents = shape_of(args["index"])[: self.depth]
        index = builder.crop(
            args["index"], (*(Span(0, size) for size in extents), *[Span(0, 1)] * len(self._row))
        )
        offsets = []
        for axis, size in enumerate(extents):
            if axis == args["dim"] % len(self.shape):
                # A scatter takes no negative index, and neither does index_select.
                flat = builder.reshape(index, [sizes.product(extents)])
                rows = builder.call(aten.index_select.default, self._offsets(builder, axis), 0, flat)
                offsets.append(builder.reshape(rows, extents))
            else:
                first = builder.slice(self._offsets(builder, axis), 0, Span(0, size))
                offsets.append(builder.reshape(first, [size, *[1] * (self.depth - axis - 1)]))
        return offsets
