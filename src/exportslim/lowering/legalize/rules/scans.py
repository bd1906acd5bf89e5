"""Cumulative operators as parallel prefix scans: each step doubles the window that an element covers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from exportslim.graph.editor import Editor
from exportslim.graph.nodes import attribute_of, source_of
from exportslim.lowering.legalize.rules.registry import Operands, RuleKind, legalizes
from exportslim.lowering.legalize.rules.tensors import at_least_single, doublings, positions

aten = torch.ops.aten


def _earlier(x: Tensor, dim: int, distance: int) -> Tensor:
    """Return each element's predecessor at a distance, or the first element where it has none."""
    return x.index_select(dim, (torch.arange(x.shape[dim]) - distance).clamp(min=0))


def _scan(x: Tensor, dim: int, combine: Callable[[Tensor, Tensor], Tensor], dtype: torch.dtype) -> Any:
    if (distances := doublings(x.shape[dim]) if x.dim() else []) is None:
        return NotImplemented
    for distance in distances:
        x = torch.where(positions(x, dim) >= distance, combine(_earlier(x, dim, distance), x), x)
    return x.to(dtype, copy=True)


@legalizes(aten.cumprod.default)
def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    """In double, as eager accumulates: a window's product may overflow where no prefix does."""
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    x = x.to(dtype)
    return _scan(x.double() if x.is_floating_point() else x, dim, torch.mul, dtype)


@legalizes(aten.logcumsumexp.default, aten._logcumsumexp.default)
def logcumsumexp(x: Tensor, dim: int) -> Any:
    return _scan(at_least_single(x), dim, torch.logaddexp, x.dtype)


def _with_body(_: Editor, node: Node) -> Operands:
    return (attribute_of(source_of(node)).forward, *node.args[1:]), {}


@legalizes("associative_scan", kind=RuleKind.EARLY, operands=_with_body)
def associative_scan(combine: Callable[..., Any], xs: Sequence[Tensor], shared: Sequence[Any]) -> Any:
    """Scan along the first axis. ``combine`` takes one row of each tensor twice, and then what is shared."""
    if (distances := doublings(xs[0].shape[0])) is None:
        return NotImplemented
    combine_all = torch.vmap(lambda *rows: list(combine(*rows, *shared)))
    for distance in distances:
        combined = combine_all(*(_earlier(x, 0, distance) for x in xs), *xs)
        xs = [torch.where(positions(x, 0) >= distance, new, x) for new, x in zip(combined, xs, strict=True)]
    return [x.clone() for x in xs]


def _running_best(x: Tensor, dim: int, is_as_good: Callable[[Tensor, Tensor], Tensor]) -> Any:
    """The later of two equal elements wins, and NaN beats every number."""
    if (distances := doublings(x.shape[dim]) if x.dim() else []) is None:
        return NotImplemented
    index = positions(x, dim).expand(x.shape) if x.dim() else torch.zeros([], dtype=torch.int64)
    for distance in distances:
        before = _earlier(x, dim, distance)
        stays = is_as_good(x, before) | (x != x)
        x, index = torch.where(stays, x, before), torch.where(stays, index, _earlier(index, dim, distance))
    return x.clone(), index.clone()


@legalizes(aten.cummax.default)
def cummax(x: Tensor, dim: int) -> Any:
    return _running_best(x, dim, torch.ge)


@legalizes(aten.cummin.default)
def cummin(x: Tensor, dim: int) -> Any:
    return _running_best(x, dim, torch.le)
