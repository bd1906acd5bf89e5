"""The classical orthogonal polynomials by their recurrences, in a loop up to the highest degree."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from exportslim.graph import sizes
from exportslim.lowering import private
from exportslim.lowering.legalize.rules.registry import RuleKind, legalizes
from exportslim.lowering.legalize.rules.tensors import in_common_float

# From the degree k, the argument, and the values of degrees k and k - 1, to that of degree k + 1.
Recurrence = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
First = Callable[[Tensor], Tensor]  # the polynomial of degree 1


def _evaluate(first: First, recurrence: Recurrence, is_shifted: bool, x: Any, degree: Any) -> Any:
    x, degree = torch.broadcast_tensors(*in_common_float(x, degree))
    if sizes.is_empty(shape := x.shape):
        return NotImplemented
    x = (x * 2 - 1 if is_shifted else x).flatten().clone()
    degree = torch.where(degree.isfinite(), degree.trunc(), -1).flatten()

    def step(k: Tensor, value: Tensor, before: Tensor, x: Tensor, degree: Tensor) -> Any:
        return k + 1, torch.where(k < degree, recurrence(k, x, value, before), value), value.clone()

    start = [x.new_ones(1), first(x).clone(), torch.ones_like(x)]
    _, value, _ = private.while_loop(lambda k, *rest: (k < rest[-1]).any(), step, start, [x, degree])
    return torch.where(degree < 0, 0, torch.where(degree == 0, 1, value)).view(shape)


def _register(name: str, first: First, recurrence: Recurrence, is_shifted: bool = False) -> None:
    names = [f"aten::special_{name}{overload}" for overload in ("", ".x_scalar", ".n_scalar")]
    legalizes(*names, kind=RuleKind.EARLY)(functools.partial(_evaluate, first, recurrence, is_shifted))


_CHEBYSHEV: dict[str, First] = {
    "t": lambda x: x,
    "u": lambda x: 2 * x,
    "v": lambda x: 2 * x - 1,
    "w": lambda x: 2 * x + 1,
}
for _kind, _first in _CHEBYSHEV.items():
    for _prefix in ("", "shifted_"):
        _register(
            f"{_prefix}chebyshev_polynomial_{_kind}", _first, lambda k, x, p, q: 2 * x * p - q, bool(_prefix)
        )
_register("hermite_polynomial_h", lambda x: 2 * x, lambda k, x, p, q: 2 * x * p - 2 * k * q)
_register("hermite_polynomial_he", lambda x: x, lambda k, x, p, q: x * p - k * q)
_register(
    "laguerre_polynomial_l", lambda x: 1 - x, lambda k, x, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1)
)
_register("legendre_polynomial_p", lambda x: x, lambda k, x, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1))
