"""Fourier transforms as matrix products, on real and imaginary parts.

A short transform is one product with a stored matrix, which a delegate runs about as fast as an FFT. A long
one is split by Cooley and Tukey's rule, and a long prime one becomes a convolution by Bluestein's.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from exportslim.graph import sizes
from exportslim.graph.sizes import Size
from exportslim.lowering.legalize.rules.complex_numbers import times
from exportslim.lowering.legalize.rules.movement import overlap_add
from exportslim.lowering.legalize.rules.parts import Complex, is_join, legalizes_complex
from exportslim.lowering.legalize.rules.registry import RuleKind, legalizes, of_any_dtype
from exportslim.lowering.legalize.rules.tensors import constant, padded
from exportslim.lowering.sizes.bounds import planned_size

aten = torch.ops.aten

_LONGEST_STORED = 512  # a megabyte of matrix for a real transform
_LONGEST_DYNAMIC = 2048  # its matrix is computed on every call
_BY_ROOT, _BY_LENGTH = 1, 2


def _phases(turns: Any, length: Size, dtype: torch.dtype) -> Complex:
    """Return ``exp(-2 pi i turns() / length)``, stored if the length is static."""

    def angle() -> Tensor:
        return turns().fmod(length).double() / length * (-2 * math.pi)

    if not sizes.is_static(length):
        return Complex(angle().cos().to(dtype), angle().sin().to(dtype))
    # The sine of a half turn must be zero, or a real bin's angle would be -pi as often as pi.
    real, imag = (
        lambda f=f: f(angle()).round(decimals=15).add(0.0).to(dtype) for f in (torch.cos, torch.sin)
    )
    return Complex(constant(real), constant(imag))


def _matrix(rows: Size, columns: Size, length: Size, dtype: torch.dtype) -> Complex:
    return _phases(lambda: torch.arange(rows)[:, None] * torch.arange(columns), length, dtype)


def _is_direct(length: Size) -> bool:
    return not sizes.is_static(length) or length <= _LONGEST_STORED


def _can_transform(lengths: Sequence[Size]) -> bool:
    return all(sizes.is_static(n) or 0 < (planned_size(n) or 0) <= _LONGEST_DYNAMIC for n in lengths)


def _dft(x: Complex) -> Complex:
    """Return the forward transform of the last axis."""
    *batch, length = x.real.shape
    dtype = x.real.dtype
    if _is_direct(length):
        cos, sin = _matrix(length, length, length, dtype)
        return Complex(
            F.linear(x.real, cos) - F.linear(x.imag, sin), F.linear(x.real, sin) + F.linear(x.imag, cos)
        )
    rows = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if rows == 1:
        return _bluestein(x)
    columns = length // rows
    inner = _dft(x.each(lambda part: part.reshape(-1, rows, columns).mT))
    outer = _dft(times(inner, _matrix(columns, rows, length, dtype)).each(lambda part: part.mT))
    return outer.each(lambda part: part.mT.reshape(*batch, length))


def _inverse_dft(x: Complex) -> Complex:
    """Return the inverse transform of the last axis, not yet divided by its length."""
    imag, real = _dft(Complex(x.imag, x.real))
    return Complex(real, imag)


def _bluestein(x: Complex) -> Complex:
    length, dtype = x.real.shape[-1], x.real.dtype
    longer = 1 << (2 * length - 1).bit_length()
    chirp = _phases(lambda: torch.arange(length) ** 2, 2 * length, dtype)
    kernel = _phases(
        lambda: -(((torch.arange(longer) + longer // 2) % longer - longer // 2) ** 2), 2 * length, dtype
    )
    spectrum = _dft(times(x, chirp).each(lambda part: padded(part, -1, 0, longer - length)))
    convolved = _inverse_dft(times(spectrum, _dft(kernel)))
    return times(convolved.each(lambda part: part[..., :length] / longer), chirp)


def _along(x: Complex, dims: Sequence[int], forward: bool) -> Complex:
    for dim in dims:
        swap = functools.partial(torch.transpose, dim0=dim, dim1=-1)
        x = (_dft if forward else _inverse_dft)(x.each(swap)).each(swap)
    return x


def _normalized(x: Tensor, normalization: int, lengths: Sequence[Size]) -> Tensor:
    count = torch.full([], math.prod(lengths), dtype=x.dtype)
    return x / count if normalization == _BY_LENGTH else x / count.sqrt() if normalization == _BY_ROOT else x


@legalizes_complex(aten._fft_c2c.default)
def complex_to_complex(x: Complex, dims: Sequence[int], normalization: int, forward: bool) -> Any:
    lengths = [x.real.shape[dim] for dim in dims]
    if not _can_transform(lengths):
        return NotImplemented
    return _along(x, dims, forward).each(lambda part: _normalized(part, normalization, lengths))


@legalizes_complex(aten._fft_r2c.default)
def real_to_complex(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Any:
    lengths = [x.shape[dim] for dim in dims]
    if not _can_transform(lengths):
        return NotImplemented
    signal, length = x.transpose(dims[-1], -1), lengths[-1]
    bins = length // 2 + 1 if onesided else length
    if _is_direct(length):
        spectrum = _matrix(bins, length, length, x.dtype).each(lambda matrix: F.linear(signal, matrix))
    else:
        real, imag = _dft(Complex(signal, torch.zeros_like(signal))).each(lambda part: part[..., :bins])
        spectrum = Complex(real, torch.where(torch.arange(bins) * 2 % length == 0, 0, imag))
    spectrum = _along(spectrum.each(lambda part: part.transpose(dims[-1], -1)), dims[:-1], forward=True)
    return spectrum.each(lambda part: _normalized(part, normalization, lengths))


@legalizes_complex(aten._fft_c2r.default)
def complex_to_real(x: Complex, dims: Sequence[int], normalization: int, length: Size) -> Any:
    """Each bin with a mirror image counts twice, and the real part of the sum is the signal."""
    lengths = [*(x.real.shape[dim] for dim in dims[:-1]), length]
    if not _can_transform(lengths):
        return NotImplemented
    bins, dtype = length // 2 + 1, x.real.dtype
    counts = torch.where(torch.arange(bins) * 2 % length == 0, 1, 2).to(dtype)
    spectrum = _along(x, dims[:-1], forward=False).each(lambda part: part.transpose(dims[-1], -1)[..., :bins])
    if _is_direct(length):
        cos, sin = _matrix(length, bins, length, dtype)
        signal = F.linear(spectrum.real, cos * counts) + F.linear(spectrum.imag, sin * counts)
    else:
        signal = _inverse_dft(spectrum.each(lambda part: padded(part * counts, -1, 0, length - bins))).real
    return _normalized(signal.transpose(dims[-1], -1), normalization, lengths)


@legalizes(aten.complex.default, kind=RuleKind.LAST, matches=is_join)
def joined_by_transform(real: Tensor, imag: Tensor) -> Any:
    """Return ``torch.complex(real, imag)`` by the one kernel that makes a complex tensor of a real one.

    Bin 1 of four samples is ``(x0 - x2) + (x3 - x1) i``. It takes no product, so it is exact.
    """
    if real.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    shape = torch.broadcast_shapes(real.shape, imag.shape)
    real, imag = (part.expand(shape).unsqueeze(-1) for part in (real, imag))
    samples = torch.cat([padded(real, -1, 0, 2), imag], -1)
    return aten._fft_r2c.default(samples, [len(shape)], 0, True).select(-1, 1)


def _full_window(window: Tensor | None, length: int | None, n_fft: int, dtype: torch.dtype) -> Tensor:
    window = torch.ones(length or n_fft, dtype=dtype) if window is None else window
    before = (n_fft - window.shape[0]) // 2
    return padded(window, 0, before, n_fft - window.shape[0] - before)


@legalizes(aten.stft.default, matches=of_any_dtype)
def stft(
    x: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    """Torch's own decomposition frames the signal with ``as_strided``, which reads an element at a time."""
    if align_to_window:
        return NotImplemented
    frames = x.unfold(-1, n_fft, hop_length or n_fft // 4) * _full_window(window, win_length, n_fft, x.dtype)
    is_onesided = not frames.is_complex() if onesided is None else onesided
    transform = torch.fft.rfft if is_onesided else torch.fft.fft
    spectrum = transform(frames, norm="ortho" if normalized else None).mT
    is_complex = frames.is_complex() if return_complex is None else return_complex
    return spectrum if is_complex else torch.view_as_real(spectrum)


@legalizes(aten.istft.default, matches=of_any_dtype)
def istft(
    x: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Size | None = None,
    return_complex: bool = False,
) -> Tensor:
    """Torch's own decomposition reads the window's values, to check that they overlap enough."""
    step, norm = hop_length or n_fft // 4, "ortho" if normalized else None
    frames = torch.fft.ifft(x.mT, norm=norm) if return_complex else torch.fft.irfft(x.mT, n_fft, norm=norm)
    window = _full_window(window, win_length, n_fft, x.dtype.to_real())
    signal = overlap_add(frames * window, step) / overlap_add((window * window).expand(x.shape[-1], -1), step)
    margin = n_fft // 2 if center else 0
    signal = padded(signal, -1, -margin, -margin if length is None else 0)
    return signal if length is None else padded(signal, -1, 0, length - signal.shape[-1])
