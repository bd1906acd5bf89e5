"""Complex arithmetic on real and imaginary parts, since hardly any kernel takes a complex tensor.

A rule here gets each complex operand as a ``Complex``, and may return one. Its result is joined by an
``aten.complex`` node, which the next rule looks through, so only those that leave the program remain.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from exportslim.graph import sizes
from exportslim.lowering.legalize.rules.registry import COMPLEX_RULES, Rule, legalizes
from exportslim.lowering.legalize.rules.special import length_of

aten = torch.ops.aten


class Complex(NamedTuple):
    real: Any
    imag: Any

    def each(self, function: Callable[[Any], Any]) -> "Complex":
        return Complex(function(self.real), function(self.imag))


def _rule(*operators: Any) -> Callable[[Any], Any]:
    return legalizes(*operators, table=COMPLEX_RULES)


@functools.cache
def joined(rule: Rule) -> Rule:
    """Return the rule with its ``Complex`` results made tensors again."""

    def join(value: Any) -> Any:
        if isinstance(value, Complex):
            dtype = torch.promote_types(value.real.dtype, value.imag.dtype)
            parts = torch.broadcast_tensors(value.real.to(dtype), value.imag.to(dtype))
            # Torch would compare dynamic strides, and so narrow the sizes.
            return torch.complex(*(x if sizes.is_static(*x.shape) else x.contiguous() for x in parts))
        return [join(item) for item in value] if isinstance(value, list | tuple) else value

    return lambda *args, **kwargs: join(rule(*args, **kwargs))


def _parts(x: Any) -> Complex:
    """Return any operand as a complex one."""
    if isinstance(x, Complex):
        return x
    return Complex(x, torch.zeros_like(x)) if isinstance(x, Tensor) else Complex(x.real, x.imag)


def _is_real(x: Any) -> bool:
    return not isinstance(x, Complex | complex)


# ---- operators that treat the two parts alike


def _on_each_part(operator: Any, *operands: int) -> Rule:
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
        _rule(_operator)(_on_each_part(_operator, *_operands))


# ---- to and from real numbers


@_rule(aten.view_as_real.default, aten.view_as_real_copy.default)
def view_as_real(x: Complex) -> Tensor:
    return torch.stack(x, -1)


@_rule(aten.view_as_complex.default, aten.view_as_complex_copy.default)
def view_as_complex(x: Tensor) -> Complex:
    return Complex(x[..., 0], x[..., 1])


@_rule(aten.real.default)
def real(x: Complex) -> Tensor:
    return x.real


@_rule(aten.imag.default)
def imag(x: Complex) -> Tensor:
    return x.imag


@_rule(aten.polar.default)
def polar(length: Tensor, turn: Tensor) -> Complex:
    return Complex(length * turn.cos(), length * turn.sin())


@_rule(aten.abs.default)
def absolute(x: Complex) -> Tensor:
    return length_of(*x)


@_rule(aten.angle.default)
def angle(x: Complex) -> Tensor:
    return torch.atan2(x.imag, x.real)


@_rule(aten.eq.Tensor, aten.eq.Scalar)
def equal(a: Any, b: Any) -> Tensor:
    return (_parts(a).real == _parts(b).real) & (_parts(a).imag == _parts(b).imag)


@_rule(aten.ne.Tensor, aten.ne.Scalar)
def not_equal(a: Any, b: Any) -> Tensor:
    return ~equal(a, b)


@_rule(aten.isnan.default)
def isnan(x: Complex) -> Tensor:
    return x.real.isnan() | x.imag.isnan()


@_rule(aten.isinf.default)
def isinf(x: Complex) -> Tensor:
    return x.real.isinf() | x.imag.isinf()


# ---- arithmetic


@_rule(aten._conj.default, aten._conj_physical.default, aten.conj_physical.default)
def conjugate(x: Complex) -> Complex:
    return Complex(x.real, -x.imag)


@_rule(aten.add.Tensor, aten.add.Scalar)
def add(a: Any, b: Any, alpha: complex = 1) -> Complex:
    a, b = _parts(a), _parts(b if alpha == 1 else times(_parts(b), alpha))
    return Complex(a.real + b.real, a.imag + b.imag)


@_rule(aten.sub.Tensor, aten.sub.Scalar)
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


@_rule(aten.mul.Tensor, aten.mul.Scalar)
def times(a: Any, b: Any) -> Complex:
    return _product(lambda x, y: x * y, a, b)


@_rule(aten.mm.default, aten.bmm.default, aten.matmul.default)
def matmul(a: Complex, b: Complex) -> Complex:
    return _product(torch.matmul, a, b)


@_rule(aten.addmm.default)
def addmm(x: Complex, a: Complex, b: Complex, *, beta: complex = 1, alpha: complex = 1) -> Complex:
    return add(times(x, beta), matmul(a, b), alpha) if beta else times(matmul(a, b), alpha)


@_rule(aten.div.Tensor, aten.div.Scalar)
def divide(a: Any, b: Any) -> Complex:
    """By way of the divisor's direction, so that its square cannot overflow."""
    if _is_real(b):
        return _parts(a).each(lambda part: part / b)
    if isinstance(b, complex):
        return times(a, 1 / b)
    length = absolute(b)
    return divide(times(a, conjugate(divide(b, length))), length)


@_rule(aten.reciprocal.default)
def reciprocal(x: Complex) -> Complex:
    return divide(1, x)


@_rule(aten.sgn.default)
def direction(x: Complex) -> Complex:
    length = absolute(x)
    return divide(x, torch.where(length == 0, 1, length))


@_rule(aten.exp.default)
def exp(x: Complex) -> Complex:
    return polar(x.real.exp(), x.imag)


@_rule(aten.log.default)
def log(x: Complex) -> Complex:
    return Complex(absolute(x).log(), angle(x))


@_rule(aten.log10.default)
def log10(x: Complex) -> Complex:
    return divide(log(x), math.log(10))


@_rule(aten.sin.default)
def sin(x: Complex) -> Complex:
    return Complex(x.real.sin() * x.imag.cosh(), x.real.cos() * x.imag.sinh())


@_rule(aten.cos.default)
def cos(x: Complex) -> Complex:
    return Complex(x.real.cos() * x.imag.cosh(), -x.real.sin() * x.imag.sinh())


@_rule(aten.sqrt.default)
def sqrt(x: Complex) -> Complex:
    return power(x, 0.5)


@_rule(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor)
def power(x: Any, exponent: Any) -> Complex:
    x = _parts(x)
    if isinstance(exponent, int | float) and exponent in (1, 2, 3):
        return functools.reduce(times, [x] * int(exponent))
    if _is_real(exponent):
        return polar(absolute(x) ** exponent, angle(x) * exponent)
    return exp(times(log(x), exponent))
