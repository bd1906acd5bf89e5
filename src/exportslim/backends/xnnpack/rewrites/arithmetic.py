"""Elementwise operators with tensor operands, and small powers as products.

x ** 3               ->    x * x * x
mul.Scalar(x, 2)     ->    mul.Tensor(x, two)
cat([-a, b]) * c     ->    cat([a, b]) * (c * signs)
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.fx import Node

from exportslim.backends.xnnpack.rewrites.forms import Form, apply_forms, computes_floats
from exportslim.driver.context import Context
from exportslim.graph import sizes
from exportslim.graph.builder import Builder
from exportslim.graph.nodes import (
    arguments,
    dtype_of,
    is_tensor,
    name_of,
    operator_of,
    rank_of,
    shape_of,
    source_of,
)
from exportslim.ops.families import CATS

aten = torch.ops.aten

T = TypeVar("T")

WHOLE_EXPONENTS = (2, 3, -1, -2)  # those that eager PyTorch computes as products too
_MOST_SIGNS = 512  # They are stored in the file.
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


def move_negations(context: Context) -> None:
    """Negate the factor of a rotary embedding, which is small and the same in every layer."""
    apply_forms(context, {"mul": _with_signs_in_factor}, "moved a negation to a factor", computes_floats)


def _with_signs_in_factor(context: Context, builder: Builder, node: Node) -> Node | None:
    operands = [x for x in node.all_input_nodes if is_tensor(x) and dtype_of(x) == dtype_of(node)]
    for joined, factor in itertools.permutations(operands, 2):
        if _joins_a_negation(joined):
            parts, dim = arguments(joined)["tensors"], arguments(joined)["dim"] % rank_of(joined)
            signs = [-1 if name_of(x) == "neg" else 1 for x in parts for _ in range(shape_of(x)[dim])]
            along = torch.tensor(signs, dtype=dtype_of(node)).view(-1, *[1] * (rank_of(joined) - dim - 1))
            plain = builder.cat([source_of(x) if name_of(x) == "neg" else x for x in parts], dim)
            signed = builder.call(aten.mul.Tensor, factor, builder.constant(along))
            return builder.call(aten.mul.Tensor, plain, signed)
    return None


def _joins_a_negation(node: Node) -> bool:
    if name_of(node) not in CATS:
        return False
    parts, dim = arguments(node)["tensors"], arguments(node)["dim"]
    is_alike = all((dtype_of(x), rank_of(x)) == (dtype_of(node), rank_of(node)) for x in parts)
    is_static = is_alike and sizes.is_static(*(shape_of(x)[dim] for x in parts))
    return is_static and shape_of(node)[dim] <= _MOST_SIGNS and any(name_of(x) == "neg" for x in parts)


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
