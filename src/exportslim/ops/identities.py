"""The calls that give back an operand: ``x * 1``, a slice of everything, a dropout in evaluation."""

import math
from collections.abc import Callable
from typing import Any

from torch.fx import Node

from exportslim.graph import sizes
from exportslim.graph.nodes import arguments, dtype_of, is_tensor, name_of, shape_of, source_of, value_of
from exportslim.ops.families import COPIES, DROPOUTS, EXPANDS, PERMUTES, RESHAPES, order_of

# Gives the one number that an argument holds everywhere, or None.
UniformValue = Callable[[Any], Any]

# With the operand's shape and dtype, these can only give the operand. A dropout that draws is a barrier.
_IDENTITY_IF_ALIKE = (
    COPIES
    | RESHAPES
    | EXPANDS
    | DROPOUTS
    | {"repeat", "tile", "slice", "narrow", "resolve_conj", "resolve_neg"}
    | {"adaptive_avg_pool1d", "adaptive_avg_pool2d", "_adaptive_avg_pool2d"}
)


def equal_operand(node: Node, uniform_value: UniformValue) -> Node | None:
    """Return the operand whose values, shape and dtype the node's result has, if there is one."""
    return next((x for x in _equal_if_alike(node, uniform_value) if _is_alike(x, node)), None)


def _equal_if_alike(node: Node, uniform_value: UniformValue) -> list[Any]:
    name, args = name_of(node), arguments(node)
    if name in ("copy", "slice_scatter"):
        return [args["src"]]
    if _keeps_first_operand(node, name, args):
        return list(args.values())[:1]
    if args.get("alpha", 1) != 1 or args.get("rounding_mode") is not None:
        return []
    return _beside_a_neutral_element(node, name, list(args.values()), uniform_value)


def _keeps_first_operand(node: Node, name: str, args: dict[str, Any]) -> bool:
    if name in PERMUTES:
        return (order := order_of(node)) == sorted(order)
    if name in ("constant_pad_nd", "pad", "roll"):
        return all(amount == 0 for amount in args["shifts" if name == "roll" else "pad"])
    if name.startswith("upsample_"):
        return all(value is None for key, value in args.items() if key.startswith("scale"))
    if name == "as_strided":  # decomposed pooling ends in one
        return args["storage_offset"] is None and _has_strides(source_of(node), args["stride"])
    return name in _IDENTITY_IF_ALIKE


def _has_strides(x: Node, strides: list[Any]) -> bool:
    tensor = value_of(x)
    return tensor.dim() == len(strides) and all(
        sizes.is_one(size) or sizes.same(own, value_of(wanted))
        for size, own, wanted in zip(tensor.shape, tensor.stride(), strides, strict=True)
    )


def _beside_a_neutral_element(node: Node, name: str, args: list[Any], value: UniformValue) -> list[Any]:
    match name, args:
        case "mul", [a, b]:
            return [x for x, other in ((a, b), (b, a)) if value(other) == 1]
        case "div" | "pow", [a, b, *_] if value(b) == 1:
            return [a]
        case "add", [a, b, *_]:
            return [x for x, other in ((a, b), (b, a)) if _is_zero(value(other), -1, node)]
        case "sub", [a, b, *_] if _is_zero(value(b), 1, node):
            return [a]
        case "where", [condition, if_true, if_false] if (chosen := value(condition)) is not None:
            return [if_true if chosen else if_false]
        case "masked_fill", [x, mask, _] if value(mask) is False:
            return [x]
    return []


def _is_zero(value: Any, sign: float, node: Node) -> bool:
    """Whether the value is the zero of this sign.

    ``x + -0.0`` and ``x - 0.0`` are ``x``. The other zero turns ``-0.0`` into ``0.0``.
    """
    return value == 0 and (not dtype_of(node).is_floating_point or math.copysign(1, value) == sign)


def _is_alike(x: Any, node: Node) -> bool:
    if not is_tensor(x) or dtype_of(x) != dtype_of(node) or dtype_of(x).is_complex:
        return False
    a, b = value_of(x), value_of(node)
    return a.device == b.device and a.layout is b.layout and sizes.same_shape(shape_of(x), shape_of(node))


def is_negative_zero(value: object) -> bool:
    return isinstance(value, float) and value == 0 and math.copysign(1, value) < 0
