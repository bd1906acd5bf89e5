"""Forms on at most four axes, for the backends whose tensors have few."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from exportslim.backends.forms import Form
from exportslim.graph import sizes
from exportslim.graph.nodes import is_tensor, name_of, rank_of
from exportslim.ops.elementwise import is_pointwise

RANK = 4


def highest_rank(node: Node) -> int:
    return max((rank_of(x) for x in (node, *node.all_input_nodes) if is_tensor(x)), default=0)


def forms_on_fewer_axes(node: Node) -> list[Form]:
    if highest_rank(node) <= RANK:
        return []
    if name_of(node) in _FORMS:
        return [_FORMS[name_of(node)]]
    return [pointwise] if is_pointwise(node) and "dim_order" not in node.kwargs else []


def around(x: Tensor, dim: int) -> Tensor:
    """Return the tensor on three axes: all those before one, that one, and all those after it."""
    dim %= x.dim()
    return x.reshape(math.prod(x.shape[:dim]), x.shape[dim], math.prod(x.shape[dim + 1 :]))


def _merged(shapes: Sequence[sizes.Shape]) -> list[list[sizes.Size]]:
    """Return shapes that broadcast as the given ones do, with neighbours merged that broadcast alike."""
    rank = max(map(len, shapes))
    axes = zip(*([1] * (rank - len(shape)) + list(shape) for shape in shapes), strict=True)
    longer = (axis for axis in axes if not all(map(sizes.is_one, axis)))
    runs = [list(run) for _, run in itertools.groupby(longer, lambda axis: tuple(map(sizes.is_one, axis)))]
    return [[math.prod(axis[at] for axis in run) for run in runs] or [1] for at in range(len(shapes))]


def pointwise(operator: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = [x for x in args if isinstance(x, Tensor) and x.dim()]
    shapes = iter(_merged([x.shape for x in tensors]))
    flat = [x.reshape(next(shapes)) if isinstance(x, Tensor) and x.dim() else x for x in args]
    result = operator(*flat, **kwargs)
    if result.dim() > RANK:
        return NotImplemented
    return result.reshape(torch.broadcast_shapes(*(x.shape for x in tensors)))


def _expand(operator: Any, x: Tensor, shape: sizes.Shape, **kwargs: Any) -> Any:
    full = x.expand(shape).shape
    before, after = _merged([x.shape, full])
    return x.reshape(before).expand(after).reshape(full) if len(after) <= RANK else NotImplemented


def _permute(operator: Any, x: Tensor, order: Sequence[int]) -> Tensor:
    """Bring one run of axes after another to its place, by exchanging it with those that lie before it."""
    shape, wanted = x.shape, [dim % x.dim() for dim in order]
    waiting = [dim for dim in range(x.dim()) if not sizes.is_one(shape[dim])]
    remaining, placed = [dim for dim in wanted if dim in waiting], list[int]()
    while remaining:
        start, count = waiting.index(remaining[0]), 1
        while count < len(remaining) and waiting[start : start + count + 1] == remaining[: count + 1]:
            count += 1
        blocks = placed, waiting[:start], remaining[:count], waiting[start + count :]
        if start:
            x = x.reshape([math.prod(shape[dim] for dim in block) for block in blocks])
            x = torch.ops.aten.permute_copy.default(x, [0, 2, 1, 3])
        placed, waiting, remaining = placed + blocks[2], blocks[1] + blocks[3], remaining[count:]
    return x.reshape([shape[dim] for dim in wanted])


def _along_an_axis(operator: Any, x: Tensor, dim: int = 0, *args: Any, **kwargs: Any) -> Any:
    whole = operator(x, dim, *args, **kwargs)
    return operator(around(x, dim), 1, *args, **kwargs).reshape(whole.shape)


def _softmax(operator: Any, x: Tensor, dim: int, *args: Any, **kwargs: Any) -> Any:
    if dim % x.dim() < x.dim() - 1:
        return _along_an_axis(operator, x, dim, *args, **kwargs)
    return operator(x.flatten(0, -2), -1, *args, **kwargs).reshape(x.shape)


def _cat(operator: Any, parts: Sequence[Tensor], dim: int = 0) -> Any:
    if any(sizes.is_empty(x.shape) for x in parts):
        return NotImplemented
    return operator([around(x, dim) for x in parts], 1).reshape(operator(parts, dim).shape)


_FORMS: dict[str, Form] = {
    "permute": _permute,
    "expand": _expand,
    "cat": _cat,
    **dict.fromkeys(("slice", "select", "cumsum", "index_select"), _along_an_axis),
    **dict.fromkeys(("softmax", "_softmax", "log_softmax", "_log_softmax"), _softmax),
}
