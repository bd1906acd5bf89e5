"""Bessel and Airy functions: their power series near zero, and Hankel's expansion beyond.

The formulas are those of the NIST Digital Library of Mathematical Functions, chapters 9 and 10.
"""

import functools
import itertools
import math

import numpy as np
import torch
from torch import Tensor

from exportslim.lowering.legalize.rules.special import in_double, polynomial

aten = torch.ops.aten

# Here the series has lost about eight digits to cancellation, and the expansion gives about eight.
_SWITCH, _SERIES_TERMS, _EXPANSION_TERMS = 9, 26, 18


def _series(order: int, x: Tensor, sign: int) -> tuple[Tensor, Tensor]:
    """Return J (``sign`` -1) or I (``sign`` 1), and the same sum with digamma's values as weights."""
    terms = [1 / math.factorial(k) / math.factorial(k + order) for k in range(_SERIES_TERMS)]
    digamma = list(
        itertools.accumulate((1 / k for k in range(1, _SERIES_TERMS + 1)), initial=-np.euler_gamma)
    )
    weighted = [term * (digamma[k] + digamma[k + order]) for k, term in enumerate(terms)]
    square, factor = x * x * (sign / 4), x / 2 if order else 1
    return polynomial(terms, square) * factor, polynomial(weighted, square) * factor


def _hankel_terms(order: float) -> list[float]:
    ratios = ((4 * order**2 - (2 * k - 1) ** 2) / (8 * k) for k in range(1, _EXPANSION_TERMS))
    return list(itertools.accumulate(ratios, lambda term, ratio: term * ratio, initial=1.0))


def _wave(order: float, x: Tensor, lag: float) -> Tensor:
    """Return the expansion of an oscillating function without its amplitude. ``lag`` is in half turns."""
    terms, step, phase = _hankel_terms(order), -1 / (x * x), x - lag * math.pi
    return polynomial(terms[::2], step) * phase.cos() - polynomial(terms[1::2], step) / x * phase.sin()


def _first_kind(order: int, x: Tensor) -> Tensor:
    far = _wave(order, x.abs(), order / 2 + 1 / 4) * (2 / math.pi / x.abs()).sqrt()
    return torch.where(x.abs() < _SWITCH, _series(order, x, -1)[0], far * x.sign() if order else far)


def _second_kind(order: int, x: Tensor) -> Tensor:
    first_kind, weighted = _series(order, x, -1)
    near = (2 * (x / 2).log() * first_kind - weighted - (2 / x if order else 0)) / math.pi
    far = _wave(order, x, order / 2 + 3 / 4) * (2 / math.pi / x).sqrt()
    return torch.where(x == 0, -torch.inf, torch.where(x < _SWITCH, near, far))


def _scaled_modified_second_kind(order: int, x: Tensor) -> Tensor:
    first_kind, weighted = _series(order, x, 1)
    near = weighted / 2 - (x / 2).log() * first_kind
    near = (1 / x - near if order else near) * x.exp()
    far = polynomial(_hankel_terms(order), 1 / x) * (math.pi / 2 / x).sqrt()
    return torch.where(x == 0, torch.inf, torch.where(x < _SWITCH, near, far))


def _modified_second_kind(order: int, x: Tensor) -> Tensor:
    return _scaled_modified_second_kind(order, x) * (-x).exp()


_FUNCTIONS = {
    "bessel_j": _first_kind,
    "bessel_y": _second_kind,
    "modified_bessel_k": _modified_second_kind,
    "scaled_modified_bessel_k": _scaled_modified_second_kind,
}
for (_name, _function), _order in itertools.product(_FUNCTIONS.items(), (0, 1)):
    in_double(f"aten::special_{_name}{_order}")(functools.partial(_function, _order))


@in_double(aten.special_airy_ai.default)
def airy_ai(x: Tensor) -> Tensor:
    def series(third: float) -> Tensor:
        terms = (1 / 9**k / math.factorial(k) / math.gamma(k + third) for k in range(_SERIES_TERMS))
        return polynomial([term / 3**third for term in terms], x * x * x)

    zeta = x.abs() * x.abs().sqrt() * 2 / 3
    decaying = polynomial(_hankel_terms(1 / 3), 1 / zeta) * (-zeta).exp() / 2
    far = torch.where(x > 0, decaying, _wave(1 / 3, zeta, 1 / 4)) / (math.pi * x.abs().sqrt()).sqrt()
    value = torch.where(zeta < _SWITCH, series(2 / 3) - x * series(4 / 3), far)
    return torch.where(x.isinf(), torch.nan, value)
