"""Reductions along one axis, which is all that some backends have."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_BY_AXES: dict[str, Any] = {
    "mean": aten.mean.dim,
    "sum": aten.sum.dim_IntList,
    "amax": aten.amax,
    "amin": aten.amin,
}


def axes_of(x: Tensor, dims: int | Sequence[int] | None) -> list[int]:
    """Return the axes that a reduction names, in order. It names all by naming none."""
    named = [dims] if isinstance(dims, int) else dims or range(x.dim())
    return sorted(dim % x.dim() for dim in named)


def along_rows(operator: Any, x: Tensor, dims: Any = None, keepdim: bool = False, **kwargs: Any) -> Any:
    """Reduce a matrix that has one row for each element of the result."""
    if not x.dim() or kwargs.get("dtype") not in (None, x.dtype):
        return NotImplemented
    name, reduced = operator.overloadpacket.__name__, axes_of(x, dims)
    if name == "any" and isinstance(dims, Sequence) and not dims:
        return NotImplemented  # Unlike the others, it reduces no axis if it is given none.
    kept = [dim for dim in range(x.dim()) if dim not in reduced]
    shape = [x.shape[dim] if dim in kept else 1 for dim in (range(x.dim()) if keepdim else kept)]
    rows = x if kept + reduced == sorted(kept + reduced) else x.permute(kept + reduced)
    rows = rows.reshape(math.prod(x.shape[dim] for dim in kept), math.prod(x.shape[dim] for dim in reduced))
    if name in _BY_AXES:
        return _BY_AXES[name](rows, [-1], True).reshape(shape)
    return getattr(torch, name)(rows, -1, True).reshape(shape)


def with_axes_kept(operator: Any, x: Tensor, dims: Any = None, keepdim: bool = False, **kwargs: Any) -> Any:
    """Reduce with ``keepdim``, and drop the axes afterwards."""
    if keepdim or not dims or not x.dim():
        return NotImplemented
    kept = [size for dim, size in enumerate(x.shape) if dim not in axes_of(x, dims)]
    return operator(x, dims, True, **kwargs).reshape(kept)
