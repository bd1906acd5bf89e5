"""Fake quantization, which rounds floats to a grid, as arithmetic.

The mask that some of these operators return serves only the backward pass.
"""

from typing import Any

import torch
from torch import Tensor

from exportslim.lowering.legalize.rules.registry import legalizes
from exportslim.lowering.legalize.rules.tensors import along, at_least_single

aten = torch.ops.aten

_SMALLEST_SCALE = 6.1e-5


def _on_grid(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, axis: int | None = None) -> Tensor:
    """Eager multiplies by the scale's reciprocal, and sends NaN to the lowest level."""
    adds_zero_first = axis is not None and zero.is_floating_point()
    scale, zero = (
        y.float().reshape([]) if axis is None else along(y.float(), axis, x.dim()) for y in (scale, zero)
    )
    steps = at_least_single(x) * (1 / scale)
    level = (steps + zero).round() if adds_zero_first else steps.round() + zero
    return ((torch.where(level > low, level, low).clamp(max=high) - zero) * scale).to(x.dtype)


@legalizes(aten.fake_quantize_per_tensor_affine_cachemask.default)
def per_tensor(x: Tensor, scale: float, zero: int, low: int, high: int) -> Any:
    return _on_grid(x, torch.full([], scale), torch.full([], zero), low, high), None


@legalizes(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default)
def per_tensor_if_on(x: Tensor, scale: Tensor, zero: Tensor, is_on: Tensor, low: int, high: int) -> Any:
    return torch.where(is_on.reshape([]) != 0, _on_grid(x, scale, zero.long(), low, high), x), None


@legalizes(aten.fake_quantize_per_channel_affine_cachemask.default)
def per_channel(x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int) -> Any:
    return _on_grid(x, scale, zero, low, high, axis), None


@legalizes(aten._fake_quantize_learnable_per_tensor_affine.default)
def learnable_per_tensor(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, *_: float) -> Tensor:
    return _on_grid(x, scale[0], zero[0].round().clamp(low, high), low, high)


@legalizes(aten._fake_quantize_learnable_per_channel_affine.default)
def learnable_per_channel(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int, *_: float
) -> Tensor:
    return _on_grid(x, scale, zero.round().clamp(low, high).long(), low, high, axis)


def _grid_for(least: Tensor, most: Tensor, low: int, high: int, is_symmetric: bool) -> tuple[Tensor, Tensor]:
    """Return the scale and the zero point that eager's fused observer chooses for a range of values."""
    is_centred = (least < 0) & (most > 0) & is_symmetric
    below, above = (high - low) // 2 + 1, (high - low) // 2
    step = torch.maximum(-least / below, most / max(above, 1))
    least = torch.where(is_centred, step * -below, least.clamp(max=0)).double()
    most = torch.where(is_centred, step * above, most.clamp(min=0)).double()
    scale = ((most - least) / (high - low)).float()
    scale = torch.where((1 / scale).isinf(), 0.1, scale)
    zero = torch.where(is_centred, (low + high) / 2, low - least / scale)
    return scale.clamp(min=_SMALLEST_SCALE), zero.round().clamp(low, high)


@legalizes(aten._fused_moving_avg_obs_fq_helper_functional.default)
def observed(
    x: Tensor,
    observes: Tensor,
    quantizes: Tensor,
    least: Tensor,
    most: Tensor,
    scale: Tensor,
    zero: Tensor,
    rate: float,
    low: int,
    high: int,
    axis: int,
    is_per_channel: bool = False,
    is_symmetric: bool = False,
) -> Any:
    """Update the moving range and the grid as the two switches say, and return them after the result."""
    if is_per_channel and least.numel() != x.shape[axis]:
        return NotImplemented  # The observer has seen no data yet, and eager would resize its state.
    observes, quantizes = observes.reshape([]) != 0, quantizes.reshape([]) != 0
    rows = (x.movedim(axis, 0).reshape(x.shape[axis], -1) if is_per_channel else x.reshape(1, -1)).float()

    def moved(old: Tensor, seen: Tensor) -> Tensor:
        seen = seen.reshape(old.shape)
        return torch.where(observes, torch.where(old.isinf(), seen, old + rate * (seen - old)), old)

    least, most = moved(least, rows.amin(1)), moved(most, rows.amax(1))
    new_scale, new_zero = _grid_for(least, most, low, high, is_symmetric)
    scale, zero = (
        torch.where(quantizes, new_scale, scale),
        torch.where(quantizes, new_zero.to(zero.dtype), zero),
    )
    rounded = _on_grid(x, scale, zero, low, high, axis if is_per_channel else None)
    return torch.where(quantizes, rounded, x), None, least, most, scale, zero
