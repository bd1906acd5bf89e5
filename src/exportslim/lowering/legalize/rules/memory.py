"""Calls that depend on eager's strides, which the runtime does not keep.

``as_strided`` and its scatter address memory, and become reads and writes by index.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from exportslim.analysis.aliases import viewed_by
from exportslim.graph import private, sizes, strides
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import arguments, is_tensor, shape_of, source_of, value_of
from exportslim.graph.sizes import Shape, Size
from exportslim.lowering.legalize.rules.registry import Operands, RuleKind, legalizes, of_any_dtype
from exportslim.lowering.legalize.rules.tensors import along

aten = torch.ops.aten


def _on_the_owner(editor: Editor, node: Node) -> Operands | None:
    """Return the call's arguments with the tensor that owns the memory, or None unless that is dense."""
    given, x = arguments(node), source_of(node)
    storage = private.storage_id(value_of(x))
    sharing = (each for each in viewed_by([x]) if is_tensor(each))
    base = min(each for each in sharing if private.storage_id(value_of(each)) == storage)
    first = value_of(x).storage_offset() if given["storage_offset"] is None else given["storage_offset"]
    if not strides.is_dense(value_of(base)) or not sizes.same(value_of(base).storage_offset(), 0):
        return None
    order = strides.order_of_all_axes(value_of(base))
    if "src" not in given:
        return (base, order, given["size"], given["stride"], first), {}
    seen_as = shape_of(x), list(value_of(x).stride()), value_of(x).storage_offset()
    return (base, order, given["src"], given["stride"], first, seen_as), {}


_addresses_memory = functools.partial(
    legalizes, kind=RuleKind.STRIDES, matches=of_any_dtype, operands=_on_the_owner, is_required=True
)


def _as_size(editor: Editor, node: Node) -> Operands:
    return [Builder(editor, node).size(value_of(node))], {}


@legalizes("sym_stride", kind=RuleKind.STRIDES, matches=of_any_dtype, operands=_as_size)
def stride(computed: Size) -> Size:
    """Compute a stride from the inputs' sizes, since the runtime has no operator that reads one."""
    return computed


def traced_as_strided(x: Tensor, shape: Shape, steps: Shape, first: Size | None = None) -> Tensor:
    """A decomposition's ``as_strided`` goes by the strides of its trace, which the graph may not have."""
    base = private.base_of(x)
    first = (x.storage_offset() if first is None else first) - base.storage_offset()
    return _read(base, strides.order_of_all_axes(base), shape, steps, first)


def _addresses(shape: Shape, steps: Shape, first: Size) -> Tensor:
    """Return the position in memory of each element of a strided view, in one row."""
    place = torch.full([], first, dtype=torch.int64)
    for dim, (size, step) in enumerate(zip(shape, steps, strict=True)):
        place = place + along(torch.arange(size) * step, dim, len(shape))
    return place.flatten()


@_addresses_memory(aten.as_strided.default, aten.as_strided_copy.default)
def _read(base: Tensor, order: list[int], shape: Shape, steps: Shape, first: Size) -> Tensor:
    return base.permute(order).flatten().index_select(0, _addresses(shape, steps, first)).view(list(shape))


@_addresses_memory(aten.as_strided_scatter.default)
def _write(base: Tensor, order: list[int], values: Tensor, steps: Shape, first: Size, seen_as: Any) -> Tensor:
    written = (
        base.permute(order).flatten().scatter(0, _addresses(values.shape, steps, first), values.flatten())
    )
    return _read(written, [0], *seen_as)
