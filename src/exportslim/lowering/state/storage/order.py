"""Storing a buffer in the order in which it is read, so that a step permutes only its new rows.

cache[:, i] = k; f(cache.transpose(1, 2))    ->    cache[:, :, i] = k.transpose(1, 2); f(cache)
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.analysis.axes import operand_axes
from exportslim.driver.manager import PassManager
from exportslim.graph import sizes
from exportslim.graph.builder import Builder
from exportslim.graph.nodes import arguments, dtype_of, name_of, rank_of, shape_of, source_of
from exportslim.lowering.state.storage.buffers import Buffer, with_forms
from exportslim.ops.families import PERMUTES, is_reshape, order_of

Order = tuple[int, ...]

_NEW_ROWS = {"index_put": "values", "index_copy": "source", "slice_scatter": "src", "copy": "src"}


def with_state_permuted(
    manager: PassManager, methods: Mapping[str, ExportedProgram]
) -> dict[str, ExportedProgram]:
    return with_forms(manager, methods, _choose)


@dataclass(frozen=True)
class _Permuted:
    order: Order

    def of_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.permute(self.order)

    def of_node(self, builder: Builder, x: Node) -> Node:
        padded = builder.reshape(x, [*[1] * (len(self.order) - rank_of(x)), *shape_of(x)])
        return builder.permute(padded, self.order)

    def back(self, builder: Builder, stored: Node) -> Node:
        return builder.permute(stored, [self.order.index(axis) for axis in range(len(self.order))])

    def updated(self, builder: Builder, update: Node, stored: Node) -> Node:
        args, name = arguments(update), _NEW_ROWS[name_of(update)]
        changes: dict[str, object] = {"self": stored, name: self.of_node(builder, args[name])}
        if "dim" in args:
            changes["dim"] = self.order.index(args["dim"] % len(self.order))
        for axis, index in enumerate(args.get("indices", ())):
            if index is not None:
                changes["indices"] = [*[None] * self.order.index(axis), index]
        return builder.rebuild(update, changes)


def _choose(uses: list[Buffer]) -> _Permuted | None:
    wanted: set[Order | None] = set()
    for buffer in uses:
        if not all(map(_can_follow, buffer.versions[1:])):
            return None
        axes = {axis: axis for axis in range(rank_of(buffer.node))}
        for reader in (each for version in buffer.versions for each in buffer.readers(version)):
            wanted.update(_orders_read(reader, axes, shape_of(buffer.node)))
    return _Permuted(order) if len(wanted) == 1 and (order := wanted.pop()) else None


def _can_follow(update: Node) -> bool:
    args = arguments(update)
    indices = [index for index in args.get("indices", ()) if index is not None]
    is_plain = all(rank_of(x) == 1 and dtype_of(x) in (torch.int32, torch.int64) for x in indices)
    name = _NEW_ROWS.get(name_of(update))
    return name is not None and rank_of(args[name]) <= rank_of(update) and is_plain and len(indices) <= 1


def _orders_read(reader: Node, axes: Mapping[int, int], shape: sizes.Shape) -> Iterator[Order | None]:
    """Yield the orders that a reader wants, or None where it wants the buffer as it is.

    ``axes`` has the buffer's axis behind each of the reader's operand, but for those of size one.
    """
    long = [axis for axis, size in enumerate(shape) if not sizes.is_one(size)]
    if is_reshape(reader):
        behind = {
            axis: operand_axes(reader, axis) for axis, n in enumerate(shape_of(reader)) if not sizes.is_one(n)
        }
        kept = {axis: axes[found[source_of(reader)]] for axis, found in behind.items() if found}
        if len(kept) == len(long):
            for user in reader.users:
                yield from _orders_read(user, kept, shape)
            return
    if name_of(reader) not in PERMUTES:
        yield None
        return
    order = [axes[axis] for axis in order_of(reader) if axes.get(axis) in long]
    if len(order) > 1 and order[-2] == long[-1]:  # a product takes either form, and rows are written whole
        order[-2:] = order[-1], order[-2]
    yield None if order == long else (*(axis for axis in range(len(shape)) if axis not in long), *order)
