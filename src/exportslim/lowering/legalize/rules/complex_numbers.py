"""Complex arithmetic on real and imaginary parts. ``parts.py`` says how these rules get and return them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from exportslim.graph.private import tree_map
from exportslim.lowering.legalize.rules.parts import Complex, legalizes_complex
from exportslim.lowering.legalize.rules.registry import Function
from exportslim.lowering.legalize.rules.special import length_of

aten = torch.ops.aten


def _parts(x: Any) -> Complex:
    """Return any operand as a complex one."""
    if isinstance(x, Complex):
        return x
    return Complex(x, torch.zeros_like(x)) if isinstance(x, Tensor) else Complex(x.real, x.imag)


def _is_real(x: Any) -> bool:
    return not isinstance(x, Complex | complex)


# ---- operators that treat the two parts alike


def _on_each_part(operator: Any, *operands: int) -> Function:
    """``operands`` are the positions of the arguments that hold values, and not indices or sizes."""

    def rule(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dtype") is not None:
            if not kwargs["dtype"].is_complex:
                return operator(args[0].real, *args[1:], **kwargs)
            kwargs["dtype"] = kwargs["dtype"].to_real()

        def of_part(part: int) -> Any:
            def pick(x: Any) -> Any:
                return [_parts(item)[part] for item in x] if isinstance(x, list) else _parts(x)[part]

            return operator(*(pick(x) if i in operands else x for i, x in enumerate(args)), **kwargs)

        return tree_map(Complex, of_part(0), of_part(1))

    return rule


_LINEAR: dict[tuple[int, ...], str] = {
    (0,): "alias.default cat.default clone.default cumsum.default diagonal.default expand.default "
    "flip.default gather.default index.Tensor index_select.default mean.default mean.dim neg.default "
    "permute.default repeat.default reshape.default select.int slice.Tensor split_with_sizes.default "
    "squeeze.dim squeeze.dims sum.dim_IntList unfold.default unsqueeze.default view.default "
    "_unsafe_view.default _to_copy.default resolve_conj.default embedding.default scalar_tensor.default",
    (1,): "full.default",
    (0, 1): "copy.default full_like.default slice_scatter.default select_scatter.default",
    (0, 2): "constant_pad_nd.default index_put.default",
    (0, 3): "scatter.src scatter_add.default",
    (1, 2): "where.self",
}
for _operands, _names in _LINEAR.items():
    for _packet, _overload in (name.split(".") for name in _names.split()):
        _operator = getattr(getattr(aten, _packet), _overload)
        legalizes_complex(_operator)(_on_each_part(_operator, *_operands))


# ---- to and from real numbers


@legalizes_complex(aten.view_as_real.default, aten.view_as_real_copy.default)
def view_as_real(x: Complex) -> Tensor:
    return torch.stack(x, -1)


@legalizes_complex(aten.view_as_complex.default, aten.view_as_complex_copy.default)
def view_as_complex(x: Tensor) -> Complex:
    return Complex(x[..., 0], x[..., 1])


@legalizes_complex(aten.real.default)
def real(x: Complex) -> Tensor:
    return x.real


@legalizes_complex(aten.imag.default)
def imag(x: Complex) -> Tensor:
    return x.imag


@legalizes_complex(aten.polar.default)
def polar(length: Tensor, turn: Tensor) -> Complex:
    return Complex(length * turn.cos(), length * turn.sin())


@legalizes_complex(aten.abs.default)
def absolute(x: Complex) -> Tensor:
    return length_of(*x)


@legalizes_complex(aten.angle.default)
def angle(x: Complex) -> Tensor:
    return torch.atan2(x.imag, x.real)


@legalizes_complex(aten.eq.Tensor, aten.eq.Scalar)
def equal(a: Any, b: Any) -> Tensor:
    return (_parts(a).real == _parts(b).real) & (_parts(a).imag == _parts(b).imag)


@legalizes_complex(aten.ne.Tensor, aten.ne.Scalar)
def not_equal(a: Any, b: Any) -> Tensor:
    return ~equal(a, b)


@legalizes_complex(aten.isnan.default)
def isnan(x: Complex) -> Tensor:
    return x.real.isnan() | x.imag.isnan()


@legalizes_complex(aten.isinf.default)
def isinf(x: Complex) -> Tensor:
    return x.real.isinf() | x.imag.isinf()


# ---- arithmetic


@legalizes_complex(aten._conj.default, aten._conj_physical.default, aten.conj_physical.default)
def conjugate(x: Complex) -> Complex:
    return Complex(x.real, -x.imag)


@legalizes_complex(aten.add.Tensor, aten.add.Scalar)
def add(a: Any, b: Any, alpha: complex = 1) -> Complex:
    a, b = _parts(a), _parts(b if alpha == 1 else times(_parts(b), alpha))
    return Complex(a.real + b.real, a.imag + b.imag)


@legalizes_complex(aten.sub.Tensor, aten.sub.Scalar)
def subtract(a: Any, b: Any, alpha: complex = 1) -> Complex:
    return add(a, b, -alpha)


def _product(multiply: Callable[[Any, Any], Any], a: Any, b: Any) -> Complex:
    if _is_real(b):
        return _parts(a).each(lambda part: multiply(part, b))
    if _is_real(a):
        return _parts(b).each(lambda part: multiply(a, part))
    return Complex(
        multiply(a.real, b.real) - multiply(a.imag, b.imag),
        multiply(a.real, b.imag) + multiply(a.imag, b.real),
    )


@legalizes_complex(aten.mul.Tensor, aten.mul.Scalar)
def times(a: Any, b: Any) -> Complex:
    return _product(lambda x, y: x * y, a, b)


@legalizes_complex(aten.mm.default, aten.bmm.default, aten.matmul.default)
def matmul(a: Complex, b: Complex) -> Complex:
    return _product(torch.matmul, a, b)


@legalizes_complex(aten.addmm.default)
def addmm(x: Complex, a: Complex, b: Complex, *, beta: complex = 1, alpha: complex = 1) -> Complex:
    return add(times(x, beta), matmul(a, b), alpha) if beta else times(matmul(a, b), alpha)


@legalizes_complex(aten.div.Tensor, aten.div.Scalar)
def divide(a: Any, b: Any) -> Complex:
    """By way of the divisor's direction, so that its square cannot overflow."""
    if _is_real(b):
        return _parts(a).each(lambda part: part / b)
    if isinstance(b, complex):
        return times(a, 1 / b)
    length = absolute(b)
    return divide(times(a, conjugate(divide(b, length))), length)


@legalizes_complex(aten.reciprocal.default)
def reciprocal(x: Complex) -> Complex:
    return divide(1, x)


@legalizes_complex(aten.sgn.default)
def direction(x: Complex) -> Complex:
    length = absolute(x)
    return divide(x, torch.where(length == 0, 1, length))


@legalizes_complex(aten.exp.default)
def exp(x: Complex) -> Complex:
    return polar(x.real.exp(), x.imag)


@legalizes_complex(aten.log.default)
def log(x: Complex) -> Complex:
    return Complex(absolute(x).log(), angle(x))


@legalizes_complex(aten.log10.default)
def log10(x: Complex) -> Complex:
    return divide(log(x), math.log(10))


@legalizes_complex(aten.sin.default)
def sin(x: Complex) -> Complex:
    return Complex(x.real.sin() * x.imag.cosh(), x.real.cos() * x.imag.sinh())


@legalizes_complex(aten.cos.default)
def cos(x: Complex) -> Complex:
    return Complex(x.real.cos() * x.imag.cosh(), -x.real.sin() * x.imag.sinh())


@legalizes_complex(aten.sqrt.default)
def sqrt(x: Complex) -> Complex:
    return power(x, 0.5)


@legalizes_complex(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor)
def power(x: Any, exponent: Any) -> Complex:
    x = _parts(x)
    if isinstance(exponent, int | float) and exponent in (1, 2, 3):
        return functools.reduce(times, [x] * int(exponent))
    if _is_real(exponent):
        return polar(absolute(x) ** exponent, angle(x) * exponent)
    return exp(times(log(x), exponent))
