"""Elementwise operators with tensor operands, and small powers as products.

x ** 3               ->    x * x * x
mul.Scalar(x, 2)     ->    mul.Tensor(x, two)
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.fx import Node

from exportslim.backends.xnnpack.rewrites.forms import Form, apply_forms
from exportslim.driver.context import Context
from exportslim.graph.builder import Builder
from exportslim.graph.nodes import arguments, dtype_of, name_of, operator_of, source_of

aten = torch.ops.aten

T = TypeVar("T")

WHOLE_EXPONENTS = (2, 3, -1, -2)  # those that eager PyTorch computes as products too
_WITH_TENSOR: dict[object, object] = {
    aten.add.Scalar: aten.add.Tensor,
    aten.sub.Scalar: aten.sub.Tensor,
    aten.mul.Scalar: aten.mul.Tensor,
    aten.div.Scalar: aten.div.Tensor,
}


def rewrite_arithmetic(context: Context) -> None:
    forms: dict[str, Form] = dict.fromkeys(("add", "sub", "mul", "div"), _with_tensor_operand)
    forms |= dict.fromkeys(("pow", "reciprocal"), _power)
    apply_forms(context, forms, "wrote {} in a form that the delegate takes")


def split_factors(context: Context) -> None:
    """Take the factors out of each ``addmm``, since XNNPACK's products have none."""
    for node in context.candidates(has_factors):
        builder, args = context.builder(node), arguments(node)
        result = builder.call(aten.mm.default, args["mat1"], args["mat2"])
        result = builder.call(aten.mul.Tensor, result, args["alpha"])
        if args["beta"] != 0:  # A factor of zero ignores even a NaN.
            addend = builder.call(aten.mul.Tensor, args["self"], args["beta"])
            result = builder.call(aten.add.Tensor, addend, result)
        context.replace(node, result, "took the factors out of an addmm")


def has_factors(node: Node) -> bool:
    is_addmm = name_of(node) == "addmm" and dtype_of(node).is_floating_point
    return is_addmm and (arguments(node)["alpha"], arguments(node)["beta"]) != (1, 1)


def _with_tensor_operand(context: Context, builder: Builder, node: Node) -> Node | None:
    args, operator = arguments(node), _WITH_TENSOR.get(operator_of(node))
    if operator is None or args.get("alpha", 1) != 1 or not isinstance(args["other"], int | float):
        return None
    return builder.call(operator, source_of(node), builder.scalar(args["other"], like=node))


def _power(context: Context, builder: Builder, node: Node) -> Node | None:
    """Roots are left alone, since XNNPACK's fail at the extremes."""
    if (exponent := exponent_of(node)) not in WHOLE_EXPONENTS:
        return None
    return whole_power(
        source_of(node),
        exponent,
        functools.partial(builder.call, aten.mul.Tensor),
        lambda x: builder.call(aten.div.Tensor, builder.scalar(1, like=x), x),
    )


def exponent_of(power: Node) -> Any:
    return {"reciprocal": -1, "sqrt": 0.5, "rsqrt": -0.5}.get(name_of(power)) or arguments(power)["exponent"]


def whole_power(x: T, exponent: float, multiply: Callable[[T, T], T], invert: Callable[[T], T]) -> T:
    """Return a power as products, of nodes or of the delegate's values."""
    product = functools.reduce(multiply, [x] * abs(int(exponent)))
    return product if exponent > 0 else invert(product)
