"""Scatters that reduce, and bags of embeddings."""

from typing import Any

import torch
from torch import Tensor

from exportslim.graph import sizes
from exportslim.lowering.legalize.rules.registry import legalizes
from exportslim.lowering.legalize.rules.tensors import along, part

aten = torch.ops.aten

_BAG_REDUCTIONS = ("sum", "mean", "amax")


@legalizes(aten.scatter_reduce.two)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, values: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if sizes.is_empty(index.shape):
        return x.clone()
    if 0 in (x.dim(), index.dim(), values.dim()):
        x1, index, values = torch.atleast_1d(x, index, values)
        return scatter_reduce(x1, 0, index, values, reduce, include_self=include_self).view(x.shape)
    for axis, extent in enumerate(index.shape):
        values = part(values, axis, 0, extent)
    if reduce in ("amax", "amin"):
        return _scatter_extreme(x, dim, index, values, reduce == "amax", include_self)
    start = x if include_self else x.scatter(dim, index, 1 if reduce == "prod" else 0)
    if reduce == "prod":
        return start * _scatter_product(x, dim % x.dim(), index, values)
    total = start.scatter_add(dim, index, values)
    if reduce == "sum":
        return total
    count = (
        torch.full_like(x, int(include_self)).scatter_add(dim, index, torch.ones_like(values)).clamp(min=1)
    )
    return total / count if x.is_floating_point() else total // count


def _scatter_extreme(
    x: Tensor, dim: int, index: Tensor, values: Tensor, largest: bool, with_x: bool
) -> Tensor:
    """A scatter writes in order, so the last value for each place stays. NaN sorts last, as it must win."""
    rank = values if largest else -values if values.is_floating_point() else ~values
    order = rank.to(torch.uint8 if rank.dtype is torch.bool else rank.dtype)
    order = order.topk(values.shape[dim], dim, largest=False).indices
    best = x.scatter(dim, index.gather(dim, order), values.gather(dim, order))
    return (torch.maximum if largest else torch.minimum)(x, best) if with_x else best


def _scatter_product(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    """Return the product of the values for each place of ``x``, by comparing every index with every place."""
    places = torch.arange(x.shape[dim])
    index = places.index_select(0, index.flatten()).view(index.shape)  # This fails on an index out of range.
    is_sent = index.unsqueeze(dim) == along(places, dim, x.dim() + 1)
    product = torch.where(is_sent, values.unsqueeze(dim), torch.ones([], dtype=x.dtype)).prod(dim + 1)
    margins = [
        n for whole, has in zip(x.shape[::-1], product.shape[::-1], strict=True) for n in (0, whole - has)
    ]
    return torch.constant_pad_nd(product.to(x.dtype), margins, 1)


@legalizes(aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(x: Tensor, dim: int, index: Tensor, values: Tensor | float, *, reduce: str) -> Tensor:
    values = values if isinstance(values, Tensor) else x.new_full(index.shape, values)
    return scatter_reduce(x, dim, index, values, "sum" if reduce == "add" else "prod")


@legalizes(aten.index_reduce.default)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, values: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    values = torch.atleast_1d(values)
    spread = along(index.long(), dim, values.dim()).expand(values.shape)
    return scatter_reduce(x, dim, spread, values, reduce, include_self=include_self)


@legalizes(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Any:
    """Rows that belong to no bag go to a spare one. The other results serve only the backward pass."""
    count, reduce = offsets.shape[0] - int(include_last_offset), _BAG_REDUCTIONS[mode]
    rows = table.index_select(0, indices.long())
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    # The last bag runs to the end, even past a last offset. Eager's vectorized sum alone stops there.
    if include_last_offset and padding_idx < 0 and reduce != "amax" and table.dtype != torch.float64:
        rows = torch.where(torch.arange(indices.shape[0])[:, None] < offsets[-1], rows, 0)
    starts = torch.zeros(indices.shape[0] + 1, dtype=torch.int64)
    starts = starts.scatter_add(0, offsets[:count].long(), torch.ones(count, dtype=torch.int64))
    bag = torch.where(indices == padding_idx, count, starts.cumsum(0)[:-1] - 1)
    empty = table.new_zeros([count + 1, table.shape[1]])
    bags = scatter_reduce(empty, 0, bag[:, None].expand(rows.shape), rows, reduce, include_self=False)
    return bags[:-1], None, None, None


@legalizes(aten.embedding_renorm.default)
def embedding_renorm(table: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    rows = table[indices.flatten()]
    norms = torch.linalg.vector_norm(rows, norm_type, 1, keepdim=True)
    return table.index_put(
        [indices.flatten()], torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    )
