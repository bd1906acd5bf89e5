"""Sorting, order statistics and searching, from ``topk`` and ``gather``."""

from typing import Any

import torch
from torch import Tensor

from exportslim.graph import sizes
from exportslim.lowering.legalize.rules.registry import RuleKind, legalizes
from exportslim.lowering.legalize.rules.tensors import doublings, part, positions, same_values, selection

aten = torch.ops.aten


@legalizes(aten.sort.default)
def sort(x: Tensor, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    """``topk`` leaves ties in any order and eager keeps theirs, so a second sorts each run by position."""
    if x.dim() == 0 or sizes.is_one(x.shape[dim]) or sizes.is_empty(x.shape):
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    length = x.shape[dim]
    values, order = (x.to(torch.uint8) if x.dtype is torch.bool else x).topk(length, dim, largest=descending)
    run_start = _run_starts(values, dim).cumsum(dim) * length
    order = (run_start + order).topk(length, dim, largest=False).values - run_start
    return x.gather(dim, order), order


@legalizes(aten.sort.stable)
def stable_sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    return sort(x, dim, descending)


def _run_starts(values: Tensor, dim: int) -> Tensor:
    """Return where an element differs from the one before it. The first does not."""
    before = (torch.arange(values.shape[dim]) - 1).clamp(min=0)
    return ~same_values(values, values.index_select(dim, before))


def _reduced(x: Tensor, dim: int, keepdim: bool, index: Tensor) -> tuple[Tensor, Tensor]:
    """Return the elements at one index along an axis, and that index."""
    values = x.gather(dim, index)
    return (values, index) if keepdim else (values.squeeze(dim), index.squeeze(dim))


@legalizes(aten.kthvalue.default)
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    if x.dim() == 0:
        return sort(x)
    return _reduced(x, dim, keepdim, part(sort(x, dim)[1], dim, k - 1, k))


@legalizes(aten.median.dim)
def median_along(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """NaN sorts last, and the first NaN is the median of any row that has one."""
    if x.dim() == 0:
        return sort(x)
    count = _count_numbers(x, dim)
    rank = torch.where(count < x.shape[dim], count, (count - 1) // 2)
    return _reduced(x, dim, keepdim, sort(x, dim)[1].gather(dim, rank))


@legalizes(aten.nanmedian.dim)
def nanmedian_along(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    if x.dim() == 0:
        return sort(x)
    count = _count_numbers(x, dim)
    rank = torch.where(count == 0, x.shape[dim] - 1, count - 1) // 2
    return _reduced(x, dim, keepdim, sort(x, dim)[1].gather(dim, rank))


def _count_numbers(x: Tensor, dim: int) -> Tensor:
    return (x == x).sum(dim, keepdim=True)


@legalizes(aten.median.default)
def median(x: Tensor) -> Tensor:
    return x.new_full([], torch.nan) if sizes.is_empty(x.shape) else median_along(x.reshape(-1), 0)[0]


@legalizes(aten.nanmedian.default)
def nanmedian(x: Tensor) -> Tensor:
    return x.new_full([], torch.nan) if sizes.is_empty(x.shape) else nanmedian_along(x.reshape(-1), 0)[0]


@legalizes(aten.mode.default)
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The end of the first longest run of equal values."""
    if x.dim() == 0:
        return sort(x)
    values, order = sort(x, dim)
    place = positions(x, dim)
    run_start = (place * _run_starts(values, dim)).cummax(dim).values
    return _reduced(x, dim, keepdim, order.gather(dim, (place - run_start).argmax(dim, keepdim=True)))


@legalizes(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    boundaries: Tensor,
    x: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Any:
    """Eager's binary search, step for step, so that NaN lands where it does there."""
    length = boundaries.shape[-1]
    if (steps := doublings(length + 1)) is None:
        return NotImplemented
    dtype = torch.result_type(boundaries, x)
    x = x.to(dtype) if isinstance(x, Tensor) else torch.full([], x, dtype=dtype)
    boundaries = (boundaries if sorter is None else boundaries.gather(-1, sorter)).to(dtype)
    keys = x.reshape(-1) if boundaries.dim() == 1 else x
    start, end = (torch.full_like(keys, bound, dtype=torch.int64) for bound in (0, length))
    for _ in steps:
        middle = (start + end) // 2
        probe = boundaries.gather(-1, middle.clamp(max=length - 1))
        goes_left = (probe > keys if right or side == "right" else probe >= keys) | (start == end)
        start, end = torch.where(goes_left, start, middle + 1), torch.where(goes_left, middle, end)
    return start.reshape(x.shape).to(torch.int32 if out_int32 else torch.int64)


@legalizes(aten.bucketize.Tensor, aten.bucketize.Scalar, kind=RuleKind.PREFERRED)
def bucketize(x: Tensor | float, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Any:
    return searchsorted(boundaries, x, out_int32=out_int32, right=right)


@legalizes(aten.histc.default)
def histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    values = x.reshape(-1)
    first, last = x.new_full([], low), x.new_full([], high)
    if low == high and not sizes.is_empty(x.shape):
        first, last = values.amin(0), values.amax(0)
    margin = (first == last).to(x.dtype)
    first, last = first - margin, last + margin
    is_counted = (values >= first) & (values <= last)
    place = torch.where(is_counted, (values - first) * bins / (last - first), 0).long().clamp(max=bins - 1)
    return x.new_zeros(bins).scatter_add(0, place, is_counted.to(x.dtype))


@legalizes(aten.unique_consecutive.default)
def unique_consecutive(x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None) -> Any:
    if (dim is not None and x.dim() > 1) or sizes.is_empty(x.shape):
        return NotImplemented
    values = x.reshape(-1)
    is_first = positions(values, 0) == 0
    starts = _run_starts(values, 0) | (values != values) | is_first  # NaNs stay apart
    run = starts.cumsum(0) - 1
    lengths = torch.zeros_like(run).scatter_add(0, run, torch.ones_like(run))
    return (
        selection(values, starts),
        run.view(x.shape) if inverse else None,
        selection(lengths, lengths > 0) if counts else None,
    )


@legalizes(aten._unique2.default)
def unique(x: Tensor, is_sorted: bool = True, inverse: bool = False, counts: bool = False) -> Any:
    values, order = sort(x.reshape(-1))
    if (found := unique_consecutive(values, True, counts)) is NotImplemented:
        return NotImplemented
    distinct, run, lengths = found
    return distinct, run.scatter(0, order, run).view(x.shape) if inverse else None, lengths
