"""``as_strided`` and its scatter, as reads and writes by index.

They address memory, so they mean what they do only under eager's strides, which the runtime does not keep.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from exportslim.analysis.aliases import viewed_by
from exportslim.graph import private, sizes, strides
from exportslim.graph.nodes import arguments, is_tensor, shape_of, source_of, value_of
from exportslim.graph.sizes import Shape, Size
from exportslim.lowering.legalize.rules.registry import Rule
from exportslim.lowering.legalize.rules.tensors import along

aten = torch.ops.aten


def reads_addresses(node: Node) -> bool:
    return node.target in (
        aten.as_strided.default,
        aten.as_strided_copy.default,
        aten.as_strided_scatter.default,
    )


def explicit_form(node: Node) -> tuple[Rule, tuple] | None:
    """Return a rule with its arguments, on the tensor that owns the memory, or None unless that is dense."""
    given, x = arguments(node), source_of(node)
    storage = private.storage_id(value_of(x))
    sharing = (each for each in viewed_by([x]) if is_tensor(each))
    base = min(each for each in sharing if private.storage_id(value_of(each)) == storage)
    first = value_of(x).storage_offset() if given["storage_offset"] is None else given["storage_offset"]
    if not strides.is_dense(value_of(base)) or not sizes.same(value_of(base).storage_offset(), 0):
        return None
    order = strides.order_of_all_axes(value_of(base))
    if "src" not in given:
        return _read, (base, order, given["size"], given["stride"], first)
    seen_as = shape_of(x), list(value_of(x).stride()), value_of(x).storage_offset()
    return _write, (base, order, given["src"], given["stride"], first, seen_as)


def traced_as_strided(x: Tensor, shape: Shape, steps: Shape, first: Size | None = None) -> Tensor:
    """A decomposition's ``as_strided`` goes by the strides of its trace, which the graph may not have."""
    base = x if x._base is None else x._base
    first = (x.storage_offset() if first is None else first) - base.storage_offset()
    return _read(base, strides.order_of_all_axes(base), shape, steps, first)


def _addresses(shape: Shape, steps: Shape, first: Size) -> Tensor:
    """Return the position in memory of each element of a strided view, in one row."""
    place = torch.full([], first, dtype=torch.int64)
    for dim, (size, step) in enumerate(zip(shape, steps, strict=True)):
        place = place + along(torch.arange(size) * step, dim, len(shape))
    return place.flatten()


def _read(base: Tensor, order: list[int], shape: Shape, steps: Shape, first: Size) -> Tensor:
    return base.permute(order).flatten().index_select(0, _addresses(shape, steps, first)).view(list(shape))


def _write(base: Tensor, order: list[int], values: Tensor, steps: Shape, first: Size, seen_as: Any) -> Tensor:
    written = (
        base.permute(order).flatten().scatter(0, _addresses(values.shape, steps, first), values.flatten())
    )
    return _read(written, [0], *seen_as)
