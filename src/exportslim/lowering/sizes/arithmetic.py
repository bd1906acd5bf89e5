"""Python's arithmetic on sizes and other numbers, in the primitive operators that the runtime has.

    -n % 8       ->    -n - (-n // 8) * 8          The runtime's remainder has the sign of the dividend.
    floor(x)     ->    -ceil(-x)
    n & 6        ->    (tensor(n) & tensor(6)).item()

This runs after ExecuTorch's last retrace. Until then each size keeps the expression that torch gave it, which
is what its bound and its equality with other sizes are proved from.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import sym_ite
from torch.fx import GraphModule, Node, Proxy, map_arg
from torch.fx.proxy import GraphAppendingTracer

from exportslim.graph import private
from exportslim.graph.builder import provenance_of
from exportslim.graph.control_flow import nodes_at_any_depth
from exportslim.graph.dialect import Dialect
from exportslim.graph.nodes import name_of, placeholders, substitute, tensors_of, value_of

aten = torch.ops.aten

_TYPES: dict[type, type] = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}
_TYPES |= {kind: kind for kind in _TYPES.values()}
_DTYPES = {int: torch.int64, float: torch.float64}


def legalize_arithmetic(module: GraphModule) -> None:
    """Rewrite a program in place, at any depth. The new calls have Python's operators as their targets."""
    for node in placeholders(module.graph):
        if isinstance(value_of(node), torch.SymInt):
            _take_as_tensor(node)
    for node in [node for node in nodes_at_any_depth(module) if node.op == "call_function"]:
        if type(value_of(node)) in _TYPES and (result := _rewritten(node)) is not None:
            if isinstance(result, Proxy):
                result = result.node
                result.meta.setdefault("val", value_of(node))  # A reader's form depends on its type.
            substitute(node, result)
            node.graph.erase_node(node)


def _take_as_tensor(argument: Node) -> None:
    """Take a dynamic ``int`` as a tensor, since the runtime refuses any number but the one in the file."""
    with argument.graph.inserting_after(placeholders(argument.graph)[-1]):
        number = argument.graph.call_function(aten._local_scalar_dense.default, (argument,))
    argument.replace_all_uses_with(number, delete_user_cb=lambda user: user is not number)
    number.meta["val"] = value_of(argument)
    _mark_as_tensor(argument, torch.int64)


def _mark_as_tensor(node: Node, dtype: torch.dtype) -> None:
    with private.faking(private.fake_mode_of(x for each in node.graph.nodes for x in tensors_of(each))):
        node.meta.update(val=torch.empty([], dtype=dtype), tensor_meta=None)


def _rewritten(node: Node) -> Any:
    """Return what replaces a call whose result is a number, or None if the runtime computes it right."""
    if not node.all_input_nodes and isinstance(value_of(node), int | float):
        return value_of(node)
    name = name_of(node).removeprefix("executorch_prim::") or getattr(node.target, "__name__", "")
    types = {_TYPES.get(type(value_of(x))) for x in node.args}
    widest = next((kind for kind in (float, int, bool) if kind in types), None)
    if (form := _FORMS.get((name.strip("_"), widest))) is None:
        return None
    tracer, previous = GraphAppendingTracer(node.graph), node.prev
    with node.graph.inserting_before(node):
        result = form(*map_arg(node.args, lambda x: Proxy(x, tracer)))  # type: ignore[arg-type, return-value]
    while (previous := previous.next) is not node:
        previous.meta.update(provenance_of(node))
    return result


def _call(target: Any, x: Proxy) -> Any:
    """Emit a call of a function that FX does not trace."""
    return x.tracer.create_proxy("call_function", target, (x,), {})


def _by_kernel(overload: Any, kind: type, *numbers: Any) -> Any:
    """Compute on tensors of one element, in the 64 bits that the primitive operators use too."""
    tracer, dtype = next(x.tracer for x in numbers if isinstance(x, Proxy)), _DTYPES[kind]

    def tensor_from(target: Any, *args: Any, **kwargs: Any) -> Proxy:
        result = tracer.create_proxy("call_function", target, args, kwargs)
        _mark_as_tensor(result.node, dtype)
        return result

    operands = [tensor_from(aten.scalar_tensor.default, x, dtype=dtype) for x in numbers]
    return _call(
        aten._local_scalar_dense.default, tensor_from(Dialect.EDGE.overload_for(overload), *operands)
    )


def _remainder(a: Any, b: Any) -> Any:
    return a - a // b * b


def _float_remainder(a: Any, b: Any) -> Any:
    rest = _by_kernel(aten.fmod.Tensor, float, a, b)
    rest = sym_ite(rest == 0.0, rest * rest * b, rest)  # Even a zero has the divisor's sign.
    return sym_ite(sym_ite(b < 0, rest > 0, rest < 0), rest + b, rest)


def _element_count(x: Proxy) -> Any:
    axes = range(value_of(x.node).dim())
    return math.prod(x.tracer.create_proxy("call_function", aten.sym_size.int, (x, i), {}) for i in axes)


def _power(base: Any, exponent: Any) -> Any:
    """Raise an integer to a natural power by squaring, since a double would round the result."""
    if isinstance(exponent, int):
        return functools.reduce(operator.mul, [base] * exponent) if exponent else 1
    # Beyond 63, only a base of 1, 0 or -1 does not overflow, and for those the parity is enough.
    result, exponent = 1, torch.sym_min(exponent, 62 + _remainder(exponent, 2))
    for _ in range(6):
        result = sym_ite(_remainder(exponent, 2) == 1, result * base, result)
        exponent = exponent // 2
        base = base * sym_ite(exponent > 0, base, 1)
    return result


def _two_to(count: Any) -> Any:
    return 2 ** min(count, 62) if isinstance(count, int) else _power(2, torch.sym_min(count, 62))


def _round_to_digits(x: Any, digits: int) -> Any:
    """Round by the exact value, as Python does. If scaling rounds to a tie, its error breaks the tie."""
    scale = 10.0 ** abs(digits)
    if digits < 0:
        scaled = x / scale
        error = x - scaled * scale
    else:
        scaled, spread = x * scale, x * (2.0**27 + 1)
        high = spread - (spread - x)  # This is Dekker's split, whose halves have exact products.
        error = (high * scale - scaled) + (x - high) * scale
    nearest = _call(round, scaled)
    excess = scaled - nearest
    nearest = nearest + sym_ite(excess == 0.5, sym_ite(error > 0.0, 1, 0), 0)
    nearest = nearest - sym_ite(excess == -0.5, sym_ite(error < 0.0, 1, 0), 0)
    return sym_ite(_magnitude(scaled) < 2.0**52, nearest * scale if digits < 0 else nearest / scale, x)


def _magnitude(x: Any) -> Any:
    return sym_ite(x > 0, x, 0 - x)


def _round(x: Any, digits: int | None = None) -> Any:
    return None if digits is None else _round_to_digits(x, digits)


# Each form is listed by the operator's name and the widest type among its operands.
_FORMS: dict[tuple[str, type | None], Callable[..., Any]] = {
    **{(name, int): lambda a: a for name in ("floor", "ceil", "trunc", "round")},
    **{("ne", kind): lambda a, b: torch.sym_not(a == b) for kind in (bool, int, float)},
    ("sym_numel", None): _element_count,
    ("not", bool): torch.sym_not,
    ("and", bool): lambda a, b: sym_ite(a, b, False),
    ("or", bool): lambda a, b: sym_ite(a, True, b),
    ("sym_float", bool): lambda a: sym_ite(a, 1.0, 0.0),
    ("abs", int): _magnitude,
    ("mod", int): _remainder,
    ("pow", int): _power,
    ("lshift", int): lambda a, count: a * _two_to(count),
    ("rshift", int): lambda a, count: a // _two_to(count),
    ("and", int): functools.partial(_by_kernel, aten.bitwise_and.Tensor, int),
    ("or", int): functools.partial(_by_kernel, aten.bitwise_or.Tensor, int),
    ("abs", float): _magnitude,
    ("floor", float): lambda a: -_call(math.ceil, -a),
    ("round", float): _round,
    ("sym_min", float): lambda a, b: torch.sym_float(sym_ite(b < a, b, a)),
    ("sym_max", float): lambda a, b: torch.sym_float(sym_ite(b > a, b, a)),
    ("mod", float): _float_remainder,
    ("pow", float): functools.partial(_by_kernel, aten.pow.Tensor_Tensor, float),
    **{("sym_sqrt", kind): functools.partial(_by_kernel, aten.sqrt.default, float) for kind in (int, float)},
}
