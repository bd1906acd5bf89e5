"""The modes of ``interpolate`` and ``grid_sample``.

Torch decomposes interpolation into one multi-axis index for each corner, the slowest kernel that the runtime
has. Resampling one axis at a time reads each tap with a plain ``index_select``.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from exportslim.graph import sizes
from exportslim.graph.sizes import Size
from exportslim.lowering import private
from exportslim.lowering.legalize.rules.registry import RuleKind, legalizes
from exportslim.lowering.legalize.rules.tensors import along, at_least_single, constant

aten = torch.ops.aten

# Where an output reads along one axis, and by how much each reading counts. None is a weight of one.
Taps = list[tuple[Tensor, Tensor | None]]

_CUBIC = -0.75  # the free parameter of Keys' kernel, as PyTorch sets it
# Up to this height plus width, eager's nearest ignores the factor of an axis that it keeps or doubles.
_SMALL_IMAGE = 128
_LINEAR, _NEAREST = 0, 1
_ZEROS, _REFLECTION = 0, 2


def _linear_taps(place: Tensor) -> Taps:
    below = place.floor()
    return [(below, 1 - (place - below)), (below + 1, place - below)]


def _cubic_taps(place: Tensor) -> Taps:
    def near(t: Tensor) -> Tensor:
        return ((_CUBIC + 2) * t - (_CUBIC + 3)) * t * t + 1

    def far(t: Tensor) -> Tensor:
        return (((t - 5) * t + 8) * t - 4) * _CUBIC

    below = place.floor()
    t = place - below
    return [(below - 1, far(t + 1)), (below, near(t)), (below + 1, near(1 - t)), (below + 2, far(2 - t))]


def _taps(
    mode: str, extent: Size, count: Size, factor: float | None, corners: bool, dtype: torch.dtype
) -> Taps:
    def number(value: Any) -> Tensor:
        return torch.full([], value, dtype=dtype)

    output = torch.arange(count).to(dtype)
    if corners:
        place = output * (number(extent - 1) / number(count - 1).clamp(min=1))
    else:
        scale = number(1 / factor) if factor else number(extent) / number(count)
        if mode.startswith("nearest"):
            return [(((output + 0.5 if mode == "nearest-exact" else output) * scale).floor(), None)]
        place = (output + 0.5) * scale - 0.5
    if mode == "cubic":
        return _cubic_taps(place)
    # Eager does not resample an axis that keeps its length, whatever the factor.
    return _linear_taps(torch.where(number(extent) == number(count), output, place.clamp(min=0)))


def _resampled(x: Tensor, dim: int, taps: Taps) -> Tensor:
    terms = []
    for place, weight in taps:
        taken = x.index_select(dim, place.long().clamp(0, x.shape[dim] - 1))
        terms.append(taken if weight is None else taken * along(weight, dim, x.dim()))
    return functools.reduce(torch.add, terms)


def _interpolate(mode: str, x: Tensor, counts: Sequence[Size], corners: bool, factors: Sequence[Any]) -> Any:
    is_nearest = mode.startswith("nearest")
    if not (is_nearest or x.is_floating_point()):
        return NotImplemented
    result = x if is_nearest else at_least_single(x)
    dtype = torch.float32 if is_nearest else result.dtype
    if mode == "nearest" and x.dim() == 4 and sizes.at_most(sum(counts), _SMALL_IMAGE):
        is_whole = [
            sizes.same(m, n) or sizes.same(m, 2 * n) for n, m in zip(x.shape[2:], counts, strict=True)
        ]
        factors = [None if whole else factor for whole, factor in zip(is_whole, factors, strict=False)]
    # The last axis is read an element at a time, so it goes first, while an enlarged image is still small.
    for dim, count, factor in reversed(list(itertools.zip_longest(range(2, x.dim()), counts, factors))):
        result = _resampled(result, dim, _taps(mode, x.shape[dim], count, factor, corners, dtype))
    return result.to(x.dtype)


def _register(mode: str, *names: str) -> None:
    def by_size(x: Tensor, counts: Sequence[Size], *rest: Any) -> Any:
        corners, *factors = (False, *rest) if mode.startswith("nearest") else rest
        return _interpolate(mode, x, counts, corners, factors)

    def by_size_or_factor(x: Tensor, counts: Sequence[Size] | None, *rest: Any) -> Any:
        *corners, factors = rest
        counts = counts or [_scaled(n, factor) for n, factor in zip(x.shape[2:], factors, strict=True)]
        return by_size(x, counts, *corners, *(factors or ()))

    for name in names:
        legalizes(getattr(aten, name).default)(by_size)
        legalizes(getattr(aten, name).vec, kind=RuleKind.PREFERRED)(by_size_or_factor)


def _scaled(extent: Size, factor: float) -> Size:
    return extent * int(factor) if factor == int(factor) else torch.sym_int(extent * factor)


_register("nearest", "upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d")
_register(
    "nearest-exact", "_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d"
)
_register("linear", "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
_register("cubic", "upsample_bicubic2d")


def _antialiased(operator: Any) -> Callable[..., Any]:
    """The filter's weights are read off eager, as what it makes of an identity matrix."""

    def resize(x: Tensor, counts: Sequence[int], corners: bool, *factors: float | None) -> Any:
        if not (x.is_floating_point() and sizes.is_static(*x.shape[2:], *counts)):
            return NotImplemented
        result = at_least_single(x)
        for dim, count, factor in reversed(list(itertools.zip_longest((2, 3), counts, factors))):
            with private.outside_tracing():
                identity = torch.eye(x.shape[dim], dtype=result.dtype)[None, None]
                rows = _band(operator(identity, [x.shape[dim], count], corners, None, factor)[0, 0])
            result = _resampled(result, dim, [(constant(a.clone), constant(b.clone)) for a, b in rows])
        return result.to(x.dtype)

    return resize


def _band(weights: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return the taps of a matrix with a column of weights for each output."""
    is_read = weights != 0
    place = (~is_read).byte().argsort(dim=0, stable=True)[: int(is_read.sum(0).max())]
    chosen = weights.gather(0, place)
    place = torch.where(chosen != 0, place, place[:1])  # or a stray NaN would be multiplied by zero
    return list(zip(place, chosen, strict=True))


for _operator in (aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default):
    legalizes(_operator, kind=RuleKind.PREFERRED)(_antialiased(_operator))


@legalizes(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    extents = list(reversed(x.shape[2:]))  # a grid's coordinates go from the last axis to the first
    points, pixels = at_least_single(grid).flatten(1, -2), at_least_single(x).flatten(2)
    taps = [_grid_taps(points[..., axis], n, mode, padding, corners) for axis, n in enumerate(extents)]
    terms = []
    for corner in itertools.product(*taps):
        index, is_inside = torch.zeros([], dtype=torch.int64), torch.ones([], dtype=torch.bool)
        for (place, _), extent in reversed(list(zip(corner, extents, strict=True))):
            is_within = (place >= 0) & (place <= extent - 1)
            index, is_inside = index * extent + torch.where(is_within, place, 0).long(), is_inside & is_within
        taken = pixels.gather(2, index[:, None].expand(-1, x.shape[1], -1))
        weight = math.prod((weight for _, weight in corner if weight is not None), start=pixels.new_ones([]))
        terms.append(torch.where(is_inside[:, None], taken * weight.expand_as(index)[:, None], 0))
    return functools.reduce(torch.add, terms).unflatten(2, grid.shape[1:-1]).to(x.dtype)


def _grid_taps(coordinate: Tensor, extent: Size, mode: int, padding: int, corners: bool) -> Taps:
    place = (coordinate + 1) / 2 * (extent - 1) if corners else ((coordinate + 1) * extent - 1) / 2

    def inside(place: Tensor) -> Tensor:
        if padding == _REFLECTION:
            edge = 0 if corners else -0.5
            span = place.new_full([], extent - 1 if corners else extent).clamp(min=1)
            place = span - ((place - edge).abs().fmod(2 * span) - span).abs() + edge
        return place if padding == _ZEROS else place.clamp(0, extent - 1)

    if mode == _NEAREST:
        return [(inside(place).round(), None)]
    if mode == _LINEAR:
        return _linear_taps(inside(place))
    return [(inside(tap), weight) for tap, weight in _cubic_taps(place)]
