"""The operators that Vulkan lacks, in those that it has. Each one that is left ends a GPU submission."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from exportslim.backends.forms import Form, ranks, reductions
from exportslim.graph import sizes
from exportslim.graph.nodes import name_of

aten = torch.ops.aten

_MOST_IMAGES = 8  # Each convolution holds a copy of the filter on the GPU.


def forms_of(node: Node) -> list[Form]:
    return [*_FORMS.get(name_of(node), ()), *ranks.forms_on_fewer_axes(node)]


# ---- arithmetic


def _with_tensor_operand(operator: Any, x: Tensor, number: Any, *alpha: float, **kwargs: Any) -> Any:
    if not isinstance(number, int | float) or alpha or kwargs or torch.result_type(x, number) != x.dtype:
        return NotImplemented
    return operator.overloadpacket.Tensor(x, number)


def _maximum(operator: Any, a: Tensor, b: Tensor) -> Any:
    return -torch.minimum(-a, -b) if a.is_floating_point() and a.dtype == b.dtype else NotImplemented


def _clamp(operator: Any, x: Tensor, low: Any = None, high: Any = None) -> Any:
    if operator is not aten.clamp.Tensor:
        return NotImplemented
    x = x if low is None else torch.maximum(x, low)
    return x if high is None else torch.minimum(x, high)


def _not_equal(operator: Any, a: Tensor, b: Any) -> Tensor:
    return torch.logical_not(a == b)


def _reciprocal(operator: Any, x: Tensor) -> Tensor:
    return aten.div.Tensor(torch.ones([1] * x.dim(), dtype=x.dtype), x)


def _logarithm(operator: Any, x: Tensor) -> Tensor:
    """``log2`` has no such form, since programs count on its being exact at the powers of two."""
    return torch.log10(x) * math.log(10)


def _variance(
    operator: Any, x: Tensor, dims: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    if operator is not aten.var.correction or not x.dim() or not sizes.is_static(*x.shape):
        return NotImplemented
    axes = reductions.axes_of(x, dims)
    count = math.prod(x.shape[dim] for dim in axes) - (1 if correction is None else correction)
    centred = x - x.mean(axes, True)
    return (centred * centred).sum(axes, keepdim) / count if count > 0 else NotImplemented


def _extreme(operator: Any, x: Tensor, *args: Any) -> Any:
    """Return ``max`` or ``min`` without the positions."""
    if operator not in (aten.max.dim, aten.min.dim, aten.max.default, aten.min.default) or not x.dim():
        return NotImplemented
    reduce = torch.amax if operator.overloadpacket is aten.max else torch.amin
    return [reduce(x, [args[0]], *args[1:]), None] if args else reduce(x, list(range(x.dim())))


# ---- layers


def _addmm(operator: Any, bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    return torch.mm(a, b) + bias if beta == alpha == 1 else NotImplemented


def _layer_norm(operator: Any, x: Tensor, shape: Sequence[int], *rest: Any) -> list[Tensor | None]:
    *affine, eps = rest
    count = math.prod(shape)
    weight, bias = (None if each is None else each.reshape(count) for each in affine)
    return [operator(x.reshape(-1, count), [count], weight, bias, eps)[0].reshape(x.shape), None, None]


def _batch_norm(operator: Any, x: Tensor, weight: Any, bias: Any, mean: Tensor, *rest: Any) -> Any:
    variance, _, eps = rest
    scale = torch.rsqrt(variance + eps) * (1 if weight is None else weight)
    shift, along = (0 if bias is None else bias) - mean * scale, [-1] + [1] * (x.dim() - 2)
    return [x * scale.reshape(along) + shift.reshape(along), None, None]


def _convolution(operator: Any, x: Tensor, weight: Tensor, bias: Any, *window: Any) -> Any:
    """The shaders take one image at a time, and transpose only in two dimensions."""
    stride, padding, dilation, transposed, extra, groups = window
    if x.dim() == 3 and transposed:
        flat = [1, *stride], [0, *padding], [1, *dilation], True, [0, *extra], groups
        return operator(x.unsqueeze(2), weight.unsqueeze(2), bias, *flat).flatten(2)
    if x.dim() != 4 or not sizes.is_static(images := x.shape[0]) or not 1 < images <= _MOST_IMAGES:
        return NotImplemented
    return torch.cat([operator(x[at : at + 1], weight, bias, *window) for at in range(images)])


def _adaptive_average(operator: Any, x: Tensor, size: Sequence[int]) -> Any:
    image = x.shape[-2:]
    if not sizes.is_static(*image) or any(extent % count for extent, count in zip(image, size, strict=True)):
        return NotImplemented
    kernel = [extent // count for extent, count in zip(image, size, strict=True)]
    return aten.avg_pool2d.default(x, kernel, kernel, [0, 0])


# ---- movement


def from_the_start(index: Tensor, extent: sizes.Size) -> Tensor:
    """Return positions with the negative ones wrapped. One that is out of range stays so."""
    return index + torch.logical_and(index < 0, index >= -extent).to(index.dtype) * extent


def _index(operator: Any, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """Merge the indexed axes and their indices, since the shader takes one vector, and no booleans."""
    given = {dim: each for dim, each in enumerate(indices) if each is not None}
    if any(each.dtype not in (torch.int32, torch.int64) for each in given.values()):
        return NotImplemented
    if x.dtype == torch.bool:
        return operator(x.float(), indices) != 0
    dims = list(given)
    others = [dim for dim in range(x.dim()) if dim not in given]
    first = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0  # Indices that are apart go to the front.
    order = [*others[:first], *dims, *others[first:]]
    before, after = ([x.shape[dim] for dim in part] for part in (others[:first], others[first:]))
    place, *rest = (from_the_start(each, x.shape[dim]) for dim, each in given.items())
    for dim, position in zip(dims[1:], rest, strict=True):
        place = place * x.shape[dim] + position
    moved = x if order == sorted(order) else x.permute(order)
    rows = moved.reshape(math.prod(before), math.prod(x.shape[dim] for dim in dims), math.prod(after))
    return operator(rows, [None, place.reshape(-1)]).reshape([*before, *place.shape, *after])


def _cat(operator: Any, parts: Sequence[Tensor], dim: int = 0) -> Any:
    if any(x.dtype != torch.bool for x in parts):
        return NotImplemented
    return operator([x.float() for x in parts], dim) != 0


def _slice_scatter(
    operator: Any, x: Tensor, new: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    if step != 1 or new.dtype != x.dtype or not sizes.is_static(x.shape[dim], start or 0, end or 0):
        return NotImplemented
    start, end, _ = slice(start, end).indices(x.shape[dim])
    before = [aten.slice.Tensor(x, dim, 0, start)] if start else []
    after = [aten.slice.Tensor(x, dim, end, x.shape[dim])] if end < x.shape[dim] else []
    return torch.cat([*before, new, *after], dim) if start < end else NotImplemented


def _select_scatter(operator: Any, x: Tensor, new: Tensor, dim: int, index: Any) -> Any:
    if not sizes.is_static(index):
        return NotImplemented
    return _slice_scatter(operator, x, new.unsqueeze(dim), dim, index, index + 1 or None)


_REDUCTION = (reductions.with_axes_kept, reductions.along_rows)
_FORMS: dict[str, Sequence[Form]] = {
    **dict.fromkeys(("mean", "sum", "amax", "amin"), _REDUCTION),
    **dict.fromkeys(("any", "argmax", "argmin"), (reductions.along_rows,)),
    **dict.fromkeys(("add", "sub", "mul", "div"), (_with_tensor_operand,)),
    **dict.fromkeys(("max", "min"), (_extreme,)),
    "maximum": [_maximum],
    "clamp": [_clamp],
    "ne": [_not_equal],
    "reciprocal": [_reciprocal],
    "log": [_logarithm],
    "var": [_variance],
    "addmm": [_addmm],
    "native_layer_norm": [_layer_norm],
    "_native_batch_norm_legit_no_training": [_batch_norm],
    "convolution": [_convolution],
    "_adaptive_avg_pool2d": [_adaptive_average],
    "index": [_index],
    "cat": [_cat],
    "slice_scatter": [_slice_scatter],
    "select_scatter": [_select_scatter],
}
