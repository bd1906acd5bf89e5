"""Poolings, one axis at a time."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from exportslim.graph import sizes
from exportslim.graph.sizes import Size
from exportslim.lowering.legalize.rules.registry import legalizes
from exportslim.lowering.legalize.rules.tensors import at_least_single, per_axis
from exportslim.lowering.sizes.bounds import planned_size

aten = torch.ops.aten


def _even_window(x: Tensor, output_size: Sequence[Size]) -> list[int] | None:
    """Return the window of the plain pooling that does the same, if there is one."""
    pairs = list(zip(x.shape[-2:], output_size, strict=True))
    is_even = sizes.is_static(*x.shape[-2:], *output_size) and all(
        count and n % count == 0 for n, count in pairs
    )
    return [n // count for n, count in pairs] if is_even else None


def _windows(extent: Size, count: int) -> tuple[Tensor, Tensor]:
    """Return each output's positions in a row, filled up with its last, and where they are not filling."""
    most = planned_size(extent) or 0
    longest = most // count if sizes.is_static(extent) and most % count == 0 else most // count + 2
    output = torch.arange(count)[:, None]
    start, stop = output * extent // count, ((output + 1) * extent + (count - 1)) // count
    place = start + torch.arange(longest)
    return torch.minimum(place, stop - 1), place < stop


def _has_windows(x: Tensor, output_size: Sequence[Size]) -> bool:
    is_bounded = all(planned_size(extent) for extent in x.shape[-2:])
    return is_bounded and sizes.is_static(*output_size) and all(output_size)


def _taken(x: Tensor, place: Tensor) -> Tensor:
    return x.index_select(-1, place.flatten()).unflatten(-1, place.shape)


@legalizes(aten._adaptive_avg_pool2d.default)
def adaptive_avg_pool2d(x: Tensor, output_size: Sequence[Size]) -> Any:
    output_size = per_axis(output_size, 2)
    if window := _even_window(x, output_size):
        return F.avg_pool2d(x, window)
    if not _has_windows(x, output_size):
        return NotImplemented
    result = at_least_single(x)
    for count in reversed(output_size):
        place, is_inside = _windows(result.shape[-1], count)
        result = (torch.where(is_inside, _taken(result, place), 0).sum(-1) / is_inside.sum(-1)).mT
    return result.to(x.dtype)


@legalizes(aten.adaptive_max_pool2d.default)
def adaptive_max_pool2d(x: Tensor, output_size: Sequence[Size]) -> Any:
    output_size = per_axis(output_size, 2)
    if window := _even_window(x, output_size):
        return F.max_pool2d(x, window), aten.max_pool2d_with_indices(x, window)[1]
    if not _has_windows(x, output_size):
        return NotImplemented
    values, index = x, torch.arange(x.shape[-2] * x.shape[-1]).view(x.shape[-2:]).expand(x.shape)
    for count in reversed(output_size):
        place, _ = _windows(values.shape[-1], count)
        values, best = _taken(values, place).max(-1, keepdim=True)
        values, index = values.squeeze(-1).mT, _taken(index, place).gather(-1, best).squeeze(-1).mT
    return values, index


def max_pool2d_with_indices(
    x: Tensor, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], *rest: Any
) -> tuple[Tensor, Tensor]:
    """Return a max pooling as the maxima of gathered windows, which keep NaN."""
    counts = aten.max_pool2d_with_indices(x, kernel, stride, padding, *rest)[0].shape[-2:]
    windows = zip(
        counts, *(per_axis(each, 2) for each in (kernel, stride or kernel, padding, rest[0])), strict=True
    )
    values, index = x, torch.arange(x.shape[-2] * x.shape[-1]).view(x.shape[-2:]).expand(x.shape)
    for count, taps, step, margin, gap in reversed(list(windows)):
        place = torch.arange(count)[:, None] * step - margin + torch.arange(taps) * gap
        # A tap in the padding repeats the window's nearest tap inside. A dilated window may have none.
        first, last = place % gap, values.shape[-1] - 1 - (values.shape[-1] - 1 - place) % gap
        place = torch.minimum(torch.maximum(place, first), last)
        taken = _taken(values, place := place.clamp(min=0))
        if margin and gap > 1:
            taken = torch.where(first <= last, taken, -torch.inf)
        values, best = taken.max(-1, keepdim=True)
        values, index = values.squeeze(-1).mT, _taken(index, place).gather(-1, best).squeeze(-1).mT
    return values, index


@legalizes(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default)
def fractional_max_pool(x: Tensor, kernel: Sequence[int], counts: Sequence[int], samples: Tensor) -> Any:
    """Each channel has a sample for each axis, which places its windows."""
    rank = len(kernel)
    planes = x.reshape(-1, *x.shape[-rank:])
    samples = (samples.flip(-1) if rank == 2 else samples).reshape(-1, rank)  # an image's width comes first
    index = torch.arange(planes[0].numel()).view(planes.shape[1:]).expand(planes.shape)
    for axis in reversed(range(rank)):
        last, count, sample = planes.shape[-1] - kernel[axis], counts[axis], samples[:, axis, None]
        output, step = torch.arange(count), x.new_full([], last) / max(count - 1, 1)
        start = torch.where(
            output == count - 1, last, ((output + sample) * step).long() - (sample * step).long()
        )
        place = (start[..., None] + torch.arange(kernel[axis])).view(
            -1, *[1] * (rank - 1), count * kernel[axis]
        )
        place = place.expand(*planes.shape[:-1], -1)
        planes, index = (each.gather(-1, place).unflatten(-1, (count, -1)) for each in (planes, index))
        planes, best = planes.max(-1, keepdim=True)
        planes, index = (each.squeeze(-1).movedim(-1, 1) for each in (planes, index.gather(-1, best)))
    return [each.reshape(*x.shape[:-rank], *counts) for each in (planes, index)]
