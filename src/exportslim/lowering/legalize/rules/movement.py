"""Padding, sliding windows and reads of raw memory, from slices, ``cat`` and ``index_select``."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from exportslim.graph import sizes
from exportslim.graph.sizes import Shape, Size
from exportslim.lowering.legalize.rules.registry import RuleKind, legalizes, of_any_dtype
from exportslim.lowering.legalize.rules.tensors import padded, part, selection

aten = torch.ops.aten

# Up to this many slices cost less than reading every element by its index.
_MOST_SLICES = 16


def _pad(x: Tensor, amounts: Sequence[Size], source: Callable[[Tensor, Size], Tensor]) -> Tensor:
    """``source`` maps positions outside an axis to those inside. Only the margins are read that way."""
    for axis in range(len(amounts) // 2):
        dim, before, after = -1 - axis, amounts[2 * axis], amounts[2 * axis + 1]
        extent = x.shape[dim]
        if not (sizes.is_static(before, after) and min(before, after) >= 0):
            x = x.index_select(dim, source(torch.arange(before + extent + after) - before, extent))
        elif before or after:
            left = [x.index_select(dim, source(torch.arange(-before, 0), extent))] if before else []
            right = [x.index_select(dim, source(torch.arange(after) + extent, extent))] if after else []
            x = torch.cat([*left, x, *right], dim)
    return x.clone()


@legalizes(
    aten.reflection_pad1d.default,
    aten.reflection_pad2d.default,
    aten.reflection_pad3d.default,
    matches=of_any_dtype,
)
def reflection_pad(x: Tensor, amounts: Sequence[Size]) -> Tensor:
    return _pad(x, amounts, lambda place, extent: -(place.abs() - (extent - 1)).abs() + (extent - 1))


@legalizes(
    aten.replication_pad1d.default,
    aten.replication_pad2d.default,
    aten.replication_pad3d.default,
    matches=of_any_dtype,
)
def replication_pad(x: Tensor, amounts: Sequence[Size]) -> Tensor:
    return _pad(x, amounts, lambda place, extent: place.clamp(0, extent - 1))


@legalizes(aten._pad_circular.default, matches=of_any_dtype)
def circular_pad(x: Tensor, amounts: Sequence[Size]) -> Any:
    if not all(sizes.at_most(0, amount) for amount in amounts):
        return NotImplemented
    return _pad(x, amounts, lambda place, extent: (place + extent).fmod(extent))


@legalizes(aten.pad.default, matches=of_any_dtype)
def pad(x: Tensor, amounts: Sequence[Size], mode: str = "constant", value: float | None = None) -> Any:
    return circular_pad(x, amounts) if mode == "circular" else NotImplemented


@legalizes(aten.unfold.default, aten.unfold_copy.default, kind=RuleKind.PREFERRED)
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if x.dim() == 0:
        return x.reshape(1)[:size]
    dim %= x.dim()
    count, blocks = (x.shape[dim] - size) // step + 1, -(-size // step)
    if sizes.is_static(count, size, step) and step > 1 and 0 < blocks <= _MOST_SLICES:
        # Cut into rows of one step, a window is a few rows side by side.
        rows = padded(x, dim, 0, (count + blocks - 1) * step - x.shape[dim]).unflatten(dim, (-1, step))
        joined = torch.cat([part(rows, dim, first, first + count) for first in range(blocks)], dim + 1)
        windows = part(joined, dim + 1, 0, size)
    else:
        place = torch.arange(count)[:, None] * step + torch.arange(size)
        windows = x.index_select(dim, place.flatten()).unflatten(dim, (count, size))
    return windows.movedim(dim + 1, -1)


def overlap_add(windows: Tensor, step: int) -> Tensor:
    """Return the sum of ``[..., count, size]`` windows that start a step apart."""
    *batch, count, size = windows.shape
    blocks, length = -(-size // step), (count - 1) * step + size
    if blocks > _MOST_SLICES:
        place = (torch.arange(count)[:, None] * step + torch.arange(size)).flatten()
        return windows.new_zeros([*batch, length]).scatter_add(
            -1, place.expand(*batch, -1), windows.flatten(-2)
        )
    rows = padded(windows, -1, 0, blocks * step - size).split(step, -1)
    shifted = [padded(row, -2, first, blocks - 1 - first) for first, row in enumerate(rows)]
    return padded(functools.reduce(torch.add, shifted).flatten(-2), -1, 0, size - blocks * step)


@legalizes(aten.diagonal_scatter.default)
def diagonal_scatter(x: Tensor, values: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    place = torch.arange(x.numel()).view(x.shape).diagonal(offset, dim1, dim2)
    return x.flatten().scatter(0, place.flatten(), values.flatten().to(x.dtype)).view(x.shape)


@legalizes("prims::convert_element_type")
def convert_element_type(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Its ATen form in torch 2.13 writes in place, by an operator that cannot be functionalized."""
    return x.to(dtype, copy=True)


@legalizes(aten.take.default)
def take(x: Tensor, index: Tensor) -> Tensor:
    """Torch's own decomposition reads an index of rank 0 as a number."""
    return x.flatten()[index.flatten()].view(index.shape)


@legalizes(aten.put.default)
def put(x: Tensor, index: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put([index.flatten()], values.flatten(), accumulate).view(x.shape)


@legalizes(aten.empty_permuted.default, aten.empty_strided.default)
def empty(shape: Shape, order: Shape, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.empty(shape, dtype=dtype)


@legalizes(aten.masked_select.default, kind=RuleKind.PREFERRED)
def masked_select(x: Tensor, mask: Tensor) -> Any:
    return selection(x, mask) if sizes.at_most(x.numel(), 2) else NotImplemented


@legalizes(aten.nonzero_static.default)
def nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Any:
    if x.dim() == 0 or sizes.is_empty(x.shape):
        return torch.full([size, x.dim()], fill_value)
    is_set = x.flatten() != 0
    slot = torch.where(is_set, is_set.cumsum(0) - 1, size).clamp(max=size)  # a spare slot takes the others
    found = torch.full([size + 1], -1).scatter(0, slot, torch.arange(x.numel()))[:size]
    coordinates = [found // math.prod(x.shape[dim + 1 :]) % extent for dim, extent in enumerate(x.shape)]
    return torch.where(found[:, None] < 0, fill_value, torch.stack(coordinates, 1))
