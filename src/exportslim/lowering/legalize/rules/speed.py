"""Calls that have a kernel, but a far faster form on other kernels. ``docs/kernels.md`` has the timings."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from exportslim.graph import sizes
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import operator_of
from exportslim.lowering.legalize.rules.registry import RuleKind, legalizes
from exportslim.lowering.legalize.rules.tensors import along, padded, part, per_axis, spread

aten = torch.ops.aten

_FEWEST_PRODUCTS = 1 << 15  # Below this, the convolution's own kernel takes less than the copies.
_FEWEST_GATHERED = 1 << 10
_MOST_OFFSETS_PER_ELEMENT = 4  # A longer table may cost more to make than the kernel takes.
_MOST_SLICES, _MOST_UNFOLDED_BYTES = 64, 64 << 20


@legalizes(aten.flip.default, kind=RuleKind.PREFERRED)
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if x.dim() else ():
        x = x.index_select(dim, torch.arange(x.shape[dim] - 1, -1, -1))
    return x.clone()


def _offsets(index: Tensor, extent: sizes.Size, stride: sizes.Size) -> Tensor:
    """Return ``index * stride`` by a lookup, which wraps a negative index and fails on one out of range."""
    table = torch.arange(extent) * stride
    return torch.cat([table, table]).index_select(0, (index.long() + extent).flatten()).view(index.shape)


@legalizes(aten.index.Tensor, kind=RuleKind.PREFERRED)
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """Merge the indexed axes and their indices, since the kernel is fast for one vector only."""
    given = {dim: each for dim, each in enumerate(indices) if each is not None}
    are_positions = all(each.dtype in (torch.int32, torch.int64) for each in given.values())
    if not are_positions or [each.dim() for each in given.values()] in ([], [1]) or sizes.is_empty(x.shape):
        return NotImplemented
    dims, extents = list(given), [x.shape[dim] for dim in given]
    if len(dims) == 1:  # No other axis is merged in, so index_select sees every index that is out of range.
        place = given[dims[0]].long() + (given[dims[0]] < 0).long() * extents[0]
    elif sizes.hint(sum(extents)) <= _MOST_OFFSETS_PER_ELEMENT * sizes.hint(aten.index(x, indices).numel()):
        steps = [math.prod(extents[at + 1 :]) for at in range(len(dims))]
        offsets = map(_offsets, given.values(), extents, steps)
        place = functools.reduce(torch.add, offsets)
    else:
        return NotImplemented
    first = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0  # Indices that are apart go to the front.
    merged = x.movedim(dims, list(range(first, first + len(dims)))).flatten(first, first + len(dims) - 1)
    taken = merged.index_select(first, place.flatten())
    return taken.reshape([*merged.shape[:first], *place.shape, *merged.shape[first + 1 :]])


@legalizes(aten.gather.default, kind=RuleKind.PREFERRED)
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Any:
    """Read by positions in the flattened tensor, since the kernel works out every element's coordinates."""
    if not sizes.is_static(*x.shape, *index.shape) or index.numel() < _FEWEST_GATHERED:
        return NotImplemented
    if index.dim() == 1:
        return x.index_select(0, index)
    dim, strides = dim % index.dim(), [math.prod(x.shape[axis + 1 :]) for axis in range(index.dim())]
    start = sum(
        along(torch.arange(extent) * stride, axis, index.dim())
        for axis, (extent, stride) in enumerate(zip(index.shape, strides, strict=True))
        if axis != dim
    )
    is_outside = (index.min() < 0) | (index.max() >= x.shape[dim])
    zero = torch.arange(1).index_select(0, is_outside.long().view(1))  # This fails where eager raises.
    place = index.long() * strides[dim] + (start + zero)
    return x.flatten().index_select(0, place.flatten()).view(index.shape)


@legalizes(aten.addmm.default, kind=RuleKind.PREFERRED)
def addmm(x: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    """Only ``mm`` has an optimized kernel. In half precision the extra rounding would show."""
    if a.dtype not in (torch.float32, torch.float64) or beta == 0:
        return NotImplemented
    product = a @ b if alpha == 1 else a @ b * alpha
    return product + (x if beta == 1 else x * beta)


def _taps_as_channels(x: Tensor, dim: int, taps: int, stride: int, dilation: int) -> Tensor:
    """Return each channel once for each tap of a window that slides along an axis."""
    reach = dilation * (taps - 1)
    shifted = [part(x, dim, at, at - reach or None, stride) for at in range(0, reach + 1, dilation)]
    return torch.stack(shifted, 2).flatten(1, 2)


@legalizes(aten.im2col.default)
def im2col(x: Tensor, *window: Sequence[int]) -> Any:
    """Torch's own decomposition reads every element by its index."""
    kernel, *steps = (per_axis(each, 2) for each in window)
    if sum(kernel) > _MOST_SLICES:
        return NotImplemented
    images = x if x.dim() == 4 else x[None]
    for dim, taps, dilation, padding, stride in zip((2, 3), kernel, *steps, strict=True):
        images = _taps_as_channels(padded(images, dim, padding, padding), dim, taps, stride, dilation)
    return images.flatten(2) if x.dim() == 4 else images.flatten(2)[0]


def has_run_time_filter(editor: Editor, node: Node) -> bool:
    """Whether this is a convolution whose filter depends on an input, so that no delegate can pack it."""
    waiting: list[Any] = [node.args[1]] if operator_of(node) is aten.convolution.default else []
    seen = set()
    while waiting:
        if (x := waiting.pop()).op == "placeholder" and editor.stored(x) is None:
            return True
        waiting += [source for source in x.all_input_nodes if source not in seen]
        seen.update(x.all_input_nodes)
    return False


@legalizes(
    aten.convolution.default,
    kind=RuleKind.PREFERRED,
    operands=lambda editor, node: (node.args, {}) if has_run_time_filter(editor, node) else None,
)
def convolution_as_product(x: Tensor, weight: Tensor, bias: Tensor | None, *window: Any) -> Any:
    """Return a convolution as im2col, by one slice for each tap of each axis, and a matrix product."""
    *steps, transposed, extra, groups = window
    rank, kernel = x.dim() - 2, weight.shape[2:]
    if not (sizes.is_static(*weight.shape) and sum(kernel) <= _MOST_SLICES and x.is_floating_point()):
        return NotImplemented
    result = aten.convolution.default(x, weight, bias, *window)
    positions = sizes.hinted_numel([result.shape[0], *result.shape[2:]])
    unfolded_bytes = positions * sizes.hint(x.shape[1]) * math.prod(kernel) * x.element_size()
    if positions * weight.numel() < _FEWEST_PRODUCTS or unfolded_bytes > _MOST_UNFOLDED_BYTES:
        return NotImplemented
    if transposed:  # it is a convolution of the spread input with the reversed filter
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        weight = weight.flip(list(range(2, 2 + rank)))
    axes = zip(range(2, 2 + rank), kernel, *(per_axis(each, rank) for each in (*steps, extra)), strict=True)
    for dim, taps, stride, padding, dilation, more in axes:
        if transposed:
            margin = dilation * (taps - 1) - padding
            x = _taps_as_channels(
                padded(spread(x, dim, stride), dim, margin, margin + more), dim, taps, 1, dilation
            )
        else:
            x = _taps_as_channels(padded(x, dim, padding, padding), dim, taps, stride, dilation)
    filters = weight.reshape(groups, result.shape[1] // groups, -1)
    product = (filters @ x.flatten(2).unflatten(1, (groups, -1))).reshape(result.shape)
    return product if bias is None else product + along(bias, 1, result.dim())
