"""How far apart two tensors are, and how far rounding may take them."""

import math
from dataclasses import dataclass

import torch

_ULPS_ALWAYS_ALLOWED = 128


@dataclass(frozen=True)
class Distance:
    """A float's error is relative to the element plus the tensor's median magnitude.

    Attributes:
        largest: The largest error, or the largest difference of integers.
        mean: The mean error, or the share of integers that differ.
        gross: The mean error relative to the element plus one, so small where all values are.
    """

    largest: float = 0
    mean: float = 0
    gross: float = 0


def distance(want: torch.Tensor, got: torch.Tensor) -> Distance:
    """Return the distance, which is infinite if only one of the tensors has a NaN or an infinity."""
    if not want.numel():
        return Distance()
    errors = element_errors(want, got)
    if not is_inexact(want):
        return Distance(float(errors.max()), float((errors > 0).double().mean()))
    gross = element_errors(want, got, scale=1).clamp(max=1)
    return Distance(float(errors.max()), float(errors.mean()), float(gross.mean()))


def element_errors(want: torch.Tensor, got: torch.Tensor, scale: float | None = None) -> torch.Tensor:
    a, b = _widened(want), _widened(got)
    if not is_inexact(want):
        # Integers past 2**53 can differ and yet be one double.
        return torch.maximum((a - b).abs(), (want != got).double())
    errors = (a - b).abs() / (finite_magnitudes(want) + (scale or _scale(want)))
    agree = (a == b) | (a.isnan() & b.isnan())
    return errors.nan_to_num(nan=math.inf, posinf=math.inf).masked_fill(agree, 0)


def opposite_zeros(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Return where one tensor has 0.0 and the other -0.0."""
    if a.is_complex():
        return opposite_zeros(a.real, b.real) | opposite_zeros(a.imag, b.imag)
    if not a.is_floating_point():
        return torch.zeros_like(a, dtype=torch.bool)
    if a.dtype.itemsize == 1:  # these have no kernel for the sign
        a, b = a.float(), b.float()
    return (a == 0) & (b == 0) & (a.signbit() != b.signbit())


def always_allowed(dtype: torch.dtype) -> float:
    """Return the error that always passes. Half precision rounds only once, from float32 arithmetic."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0
    return torch.finfo(dtype).eps * (1 if is_coarse(dtype) else _ULPS_ALWAYS_ALLOWED)


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_coarse(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize < 4


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def finite_magnitudes(tensor: torch.Tensor) -> torch.Tensor:
    return _widened(tensor).abs().nan_to_num(nan=0, posinf=0)


def _scale(tensor: torch.Tensor) -> float:
    """Return a typical magnitude, leaving out zeros and masks that are filled with the lowest float."""
    magnitudes, limits = finite_magnitudes(tensor), torch.finfo(tensor.dtype)
    typical = magnitudes[(magnitudes > 0) & (magnitudes < limits.max / 4)]
    return float(typical.median()) if typical.numel() else limits.eps
