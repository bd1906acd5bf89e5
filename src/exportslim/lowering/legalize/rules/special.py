"""Elementwise functions that have no kernel. The transcendental ones are evaluated in double."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from exportslim.lowering import private
from exportslim.lowering.legalize.rules.registry import legalizes
from exportslim.lowering.legalize.rules.tensors import as_float, at_least_single, constant, in_common_float

aten = torch.ops.aten

Function = Callable[[Tensor], Tensor]

_DEGREE = 28  # of each fitted polynomial, which is then right to single precision
_SHIFT = 8  # asymptotic series are used from here up, and a recurrence below
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)  # B2, B4 and so on
_LARGEST_LOG = math.log1p(745)  # of 1 - log(p), for the smallest double p
_EUCLID_STEPS = {torch.int64: 92, torch.int32: 46}  # Fibonacci numbers are the worst case


def in_double(*operators: Any) -> Callable[[Function], Function]:
    """Register a function of one tensor, to be evaluated in double."""

    def register(function: Function) -> Function:
        legalizes(*operators)(lambda x: function(x.double()).to(as_float(x).dtype))
        return function

    return register


def polynomial(coefficients: Any, x: Tensor) -> Tensor:
    """Horner's rule, lowest power first. A Python number would reach the runtime in single precision."""
    stored = [constant(functools.partial(torch.tensor, float(c), dtype=x.dtype)) for c in coefficients]
    return functools.reduce(lambda total, c: total * x + c, reversed(stored))


@functools.cache
def _fit(function: Function) -> Any:
    """Return the polynomial that interpolates one of eager's functions at Chebyshev's points in [-1, 1]."""
    with private.outside_tracing():
        on_arrays: Any = lambda t: function(torch.tensor(t)).numpy()  # noqa: E731
        series = np.polynomial.chebyshev.chebinterpolate(on_arrays, _DEGREE)
    return np.polynomial.chebyshev.cheb2poly(series)


def _on_half_line(function: Function) -> Function:
    """Return a fit of a function that is smooth and bounded from zero to infinity."""

    def mapped(t: Tensor) -> Tensor:
        return function(4 * (1 + t) / (1 - t))

    return lambda x: polynomial(_fit(mapped), 1 - 8 / (x + 4))


_scaled_erfcx = _on_half_line(lambda x: torch.special.erfcx(x) * (1 + x))
_scaled_i0e = _on_half_line(lambda x: torch.special.i0e(x) * (1 + x).sqrt())
_scaled_i1e = _on_half_line(lambda x: torch.special.i1e(x) * (1 + x).sqrt() * (1 + 1 / x))


def _erfcx_of_abs(x: Tensor) -> Tensor:
    return _scaled_erfcx(x.abs()) / (1 + x.abs())


@in_double(aten.special_erfcx.default)
def erfcx(x: Tensor) -> Tensor:
    tail = _erfcx_of_abs(x)
    return torch.where(x < 0, 2 * (x * x).exp() - tail, tail)


@in_double(aten.erfc.default)
def erfc(x: Tensor) -> Tensor:
    """``1 - erf(x)`` has no digits left beyond 6."""
    return torch.where(x < 3, 1 - x.erf(), _erfcx_of_abs(x) * (-x * x).exp())


@in_double(aten.special_log_ndtr.default)
def log_ndtr(x: Tensor) -> Tensor:
    t = x * math.sqrt(0.5)
    log_tail = (_erfcx_of_abs(t) / 2).log() - t * t
    return torch.where(x < 0, log_tail, (-log_tail.exp()).log1p())


def _erfinv_ratio(t: Tensor) -> Tensor:
    """Return ``erfinv(x) / x / sqrt(1 + w)``, where ``w = -log(1 - x * x)`` and ``t`` is its scaled log."""
    w = ((t + 1) / 2 * _LARGEST_LOG).expm1()
    x = (-(-w).expm1()).sqrt()
    return -torch.special.ndtri((-w).exp() / (1 + x) / 2) * math.sqrt(0.5) / x / (1 + w).sqrt()


def _erfinv(x: Tensor, one_minus_square: Tensor) -> Tensor:
    w = -one_minus_square.log()
    t = (w.log1p() * (2 / _LARGEST_LOG) - 1).clamp(max=1)
    return x * (1 + w).sqrt() * polynomial(_fit(_erfinv_ratio), t)


@in_double(aten.erfinv.default)
def erfinv(x: Tensor) -> Tensor:
    return _erfinv(x, (1 - x) * (1 + x))


@in_double(aten.special_ndtri.default)
def ndtri(p: Tensor) -> Tensor:
    return _erfinv(2 * p - 1, 4 * p * (1 - p)) * math.sqrt(2)


@in_double(aten.special_i0e.default)
def i0e(x: Tensor) -> Tensor:
    return _scaled_i0e(x.abs()) / (1 + x.abs()).sqrt()


@in_double(aten.special_i1e.default)
def i1e(x: Tensor) -> Tensor:
    return _scaled_i1e(x.abs()) / (1 + x.abs()).sqrt() / (x.sign() + 1 / x)


@in_double(aten.i0.default, aten.special_modified_bessel_i0.default)
def i0(x: Tensor) -> Tensor:
    return i0e(x) * x.abs().exp()


@in_double(aten.special_i1.default, aten.special_modified_bessel_i1.default)
def i1(x: Tensor) -> Tensor:
    return i1e(x) * x.abs().exp()


def _angle_from_integer(x: Tensor) -> Tensor:
    """Return pi times the distance to the nearest integer, which is exactly zero at the poles of gamma."""
    return (x - x.round()) * constant(lambda: torch.tensor(math.pi, dtype=torch.float64))


@in_double(aten.lgamma.default)
def lgamma(x: Tensor) -> Tensor:
    """Stirling's series, and Euler's reflection below zero."""
    y = torch.where(x < 0, 1 - x, x)
    z = y + _SHIFT
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    stirling = (z - 0.5) * z.log() - z + polynomial(terms, 1 / (z * z)) / z
    value = polynomial([math.log(2 * math.pi) / 2, 1], stirling) - sum((y + k).log() for k in range(_SHIFT))
    value = torch.where(x < 0, (math.pi / _angle_from_integer(x).sin().abs()).log() - value, value)
    return torch.where(x.isinf(), torch.inf, torch.where((x == 1) | (x == 2), 0, value))


@in_double(aten.digamma.default)
def digamma(x: Tensor) -> Tensor:
    y = torch.where(x < 0, 1 - x, x)
    z = y + _SHIFT
    series = polynomial([0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))], 1 / (z * z))
    value = z.log() - 0.5 / z - series - 1 / y - sum(1 / (y + k) for k in range(1, _SHIFT))
    reflected = torch.where(x == x.round(), torch.nan, value - math.pi / _angle_from_integer(x).tan())
    return torch.where(x < 0, reflected, value)


def _hurwitz_zeta(s: Any, q: Tensor) -> Tensor:
    """The Euler-Maclaurin sum, for positive ``q``."""
    z = q + _SHIFT
    total = sum((q + k) ** -s for k in range(_SHIFT)) + z ** (1 - s) / (s - 1) + z**-s / 2
    term = s * z ** (-s - 1)
    for k, b in enumerate(_BERNOULLI, 1):
        total = total + term * (b / math.factorial(2 * k))
        term = term * (s + 2 * k - 1) * (s + 2 * k) / (z * z)
    return total


def _zeta_of_any_sign(s: Any, q: Tensor) -> Tensor:
    """Below zero, where ``s`` is whole, the first terms are a difference of two positive sums."""
    fraction = q - q.floor()
    below = _hurwitz_zeta(s, 1 - fraction) - _hurwitz_zeta(s, 1 - q)
    return _hurwitz_zeta(s, torch.where(q < 0, fraction, q)) + torch.where(q < 0, below * (-1) ** s, 0)


@legalizes(aten.special_zeta.default, aten.special_zeta.self_scalar, aten.special_zeta.other_scalar)
def zeta(exponent: Tensor | float, start: Tensor | float) -> Tensor:
    exponent, start = in_common_float(exponent, start)
    s, q = exponent.double(), start.double()
    value = torch.where((q <= 0) & (q == q.floor()), torch.inf, _zeta_of_any_sign(s, q))
    return torch.where(s == 1, torch.inf, torch.where(s < 1, torch.nan, value)).to(start.dtype)


@legalizes(aten.polygamma.default)
def polygamma(n: int, x: Tensor) -> Tensor:
    if n == 0:
        return torch.digamma(x)
    factor = (-1) ** (n + 1) * float(math.factorial(n))
    return (_zeta_of_any_sign(n + 1, x.double()) * factor).to(as_float(x).dtype)


@legalizes(aten.exp2.default)
def exp2(x: Tensor) -> Tensor:
    return torch.pow(2.0, as_float(x))


@legalizes(aten.signbit.default)
def signbit(x: Tensor) -> Tensor:
    """The sign of a NaN cannot be read by arithmetic, so it counts as positive."""
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x < 0


@legalizes(aten.copysign.Tensor, aten.copysign.Scalar)
def copysign(x: Tensor, sign: Tensor | float) -> Tensor:
    size = as_float(x.to(torch.result_type(x, sign))).abs()
    if isinstance(sign, Tensor):
        return torch.where(signbit(sign), -size, size)
    return size * math.copysign(1, sign)


def length_of(a: Tensor, b: Tensor) -> Tensor:
    """Return the length of a vector, scaled so that neither square overflows or vanishes."""
    dtype = torch.result_type(a, b)
    a, b = (at_least_single(x.to(dtype)) for x in (a, b))
    tiny, largest = (
        constant(functools.partial(torch.tensor, bound, dtype=a.dtype))
        for bound in (torch.finfo(a.dtype).tiny, torch.finfo(a.dtype).max)
    )
    scale = torch.minimum(a.abs() + b.abs() + tiny, largest)
    a, b = a / scale, b / scale
    return ((a * a + b * b).sqrt() * scale).to(dtype)


@legalizes(aten.hypot.default)
def hypot(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a.isinf() | b.isinf(), torch.inf, length_of(a, b))  # even beside a NaN


@legalizes(aten.fmax.default)
def fmax(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a >= b) | (b != b), a, b)


@legalizes(aten.fmin.default)
def fmin(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a <= b) | (b != b), a, b)


@legalizes(aten.angle.default)
def angle(x: Tensor) -> Tensor:
    x = as_float(x)
    return torch.where(x != x, x, (x < 0).to(x.dtype) * math.pi)


@legalizes(aten.frexp.Tensor)
def frexp(x: Tensor) -> Any:
    if x.dtype is torch.float64:
        return NotImplemented
    wide = x.double()  # where the logarithm cannot round across a power of two
    exponent = torch.where(x.isfinite() & (x != 0), (wide.abs().log2() + 1e-9).floor() + 1, 0)
    return (wide / torch.pow(2.0, exponent)).to(x.dtype), exponent.int()


@legalizes(aten.ldexp.Tensor)
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    return x * torch.pow(2.0, exponent if exponent.is_floating_point() else exponent.to(as_float(x).dtype))


@legalizes(aten.gcd.default)
def gcd(a: Tensor, b: Tensor) -> Tensor:
    dtype = torch.result_type(a, b)
    a, b = torch.broadcast_tensors(a.to(dtype).abs(), b.to(dtype).abs())
    for _ in range(_EUCLID_STEPS.get(dtype, 23)):
        a, b = torch.where(b == 0, a, b), a.fmod(b.clamp(min=1))
    return a


@legalizes(aten.nextafter.default)
def nextafter(x: Tensor, towards: Tensor) -> Any:
    """A step of just over half a unit in the last place rounds to the neighbour."""
    if (dtype := torch.result_type(x, towards)) is torch.float64:
        return NotImplemented
    info, start = torch.finfo(dtype), x.double()
    step = (start.abs() * (info.eps / 2 * (1 + info.eps))).clamp(min=info.tiny * info.eps)
    moved = torch.where(
        start.isinf(), start.clamp(info.min, info.max), start + torch.where(towards > x, step, -step)
    )
    return torch.where((x == towards) | towards.isnan(), towards, moved).to(dtype)


for _side, _shift in (("l", torch.bitwise_left_shift), ("r", torch.bitwise_right_shift)):
    legalizes(f"aten::__{_side}shift__.Scalar", f"aten::__{_side}shift__.Tensor")(_shift)
