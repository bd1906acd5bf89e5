"""Declarations of the operators that work on each element alone."""

import math
from typing import Any

import torch
from torch.fx import Node

from exportslim.analysis.index_maps import only_moves
from exportslim.backends.xnnpack.emitter import FLOATS, Emitter, declares, require, static_numbers
from exportslim.backends.xnnpack.subgraph import Value
from exportslim.graph.nodes import arguments, dtype_of, is_tensor, name_of, rank_of, source_of
from exportslim.ops.elementwise import CLAMPS, bounds_of

_UNARY = {"abs": "Abs", "square": "Square", "tanh": "Tanh", "hardswish": "Hardswish"}
# In float16 on Arm, the first two are far off for large angles, and the others take small numbers for zero.
_UNARY_IN_FLOAT32 = {"sin": "Sin", "cos": "Cos", "ceil": "Ceiling", "floor": "Floor"}
_BINARY = {"add": "Add", "sub": "Subtract", "rsub": "Subtract", "mul": "Multiply", "div": "Div"}
_PRODUCTS = ("linear", "mm", "addmm", "bmm", "matmul", "xnnpack::convolution")
_SATURATED = 128  # Beyond this, a sigmoid is zero or one.


@declares(*_UNARY)
def unary(g: Emitter, node: Node) -> Value:
    return g.unary(_UNARY[name_of(node)], g.read(source_of(node)))


@declares(*_UNARY_IN_FLOAT32)
def unary_in_float32(g: Emitter, node: Node) -> Value:
    return g.in_float32(g.read(source_of(node)), lambda x: g.unary(_UNARY_IN_FLOAT32[name_of(node)], x))


@declares("neg")
def negate(g: Emitter, node: Node) -> Value:
    """XNNPACK's own negation loses the sign of zero."""
    return g.binary("Multiply", g.read(source_of(node)), -1)


@declares("exp")
def exp(g: Emitter, node: Node) -> Value:
    """The float16 kernel overflows too early on Arm."""
    return g.in_float32(g.read(source_of(node)), lambda x: _with_nan_of(g, x, g.unary("Exp", x)))


def _with_nan_of(g: Emitter, x: Value, result: Value) -> Value:
    """Restore the NaN that a kernel may drop. A float32 clamp keeps it, and makes any other number a one."""
    if not g.processors.comparisons_drop_nan:
        return result
    return g.binary("Multiply", result, g.in_float32(x, lambda x: g.clamp(x, 1, 1)))


@declares("sigmoid")
def sigmoid(g: Emitter, node: Node) -> Value:
    return _sigmoid(g, g.read(source_of(node)))


def _sigmoid(g: Emitter, x: Value) -> Value:
    may_overflow = x.dtype == torch.float32 and g.processors.sigmoid_overflows
    return g.unary("Sigmoid", g.clamp(x, -_SATURATED, _SATURATED) if may_overflow else x)


@declares("gelu")
def gelu(g: Emitter, node: Node) -> Value:
    x = g.read(source_of(node))
    if arguments(node)["approximate"] == "none":
        return g.unary("Gelu", x)
    if "ApproxGelu" not in g.lacking:
        return g.keeping_nan(x, lambda x: g.unary("ApproxGelu", x))
    slope = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2 * u)
    factor = g.binary("Add", g.binary("Multiply", g.unary("Square", x), slope * 0.044715), slope)
    return g.binary("Multiply", x, _sigmoid(g, g.binary("Multiply", x, factor)))


@declares("silu")
def silu(g: Emitter, node: Node) -> Value:
    x = g.read(source_of(node))
    return g.binary("Multiply", x, _sigmoid(g, x))


@declares("softplus")
def softplus(g: Emitter, node: Node) -> Value:
    """``relu(x) + log1p(exp(-|x|))``. XNNPACK has no ``log1p(u)``, which is ``2 atanh(u / (2 + u))``."""
    _, beta, threshold = arguments(node).values()
    static_numbers([beta, threshold], "a factor")
    require(beta > 0 and threshold >= 17, "its threshold changes its result")
    x = _scaled(g, g.convert(g.read(source_of(node)), torch.float32), beta)
    small = g.unary("Exp", g.binary("Multiply", g.unary("Abs", x), -1))
    ratio = g.binary("Div", small, g.binary("Add", small, 2))
    square = g.unary("Square", ratio)
    series: Value | float = 2 / 13
    for odd in range(11, 0, -2):
        series = g.binary("Add", g.binary("Multiply", square, series), 2 / odd)
    result = g.binary("Add", g.clamp(x, 0, math.inf), g.binary("Multiply", ratio, series))
    return g.convert(_scaled(g, result, 1 / beta), dtype_of(node))


@declares("mish")
def mish(g: Emitter, node: Node) -> Value:
    """``tanh(softplus(x))`` is ``n / (n + 2)``, where ``n = (1 + exp(x)) ** 2 - 1``."""
    x = g.convert(g.read(source_of(node)), torch.float32)
    power = g.unary("Exp", g.clamp(x, -math.inf, 20))
    n = g.binary("Multiply", power, g.binary("Add", power, 2))
    return g.convert(g.binary("Multiply", x, g.binary("Div", n, g.binary("Add", n, 2))), dtype_of(node))


@declares("hardsigmoid")
def hardsigmoid(g: Emitter, node: Node) -> Value:
    x = g.read(source_of(node))
    return g.keeping_nan(x, lambda x: g.binary("Div", g.clamp(g.binary("Add", x, 3), 0, 6), 6))


@declares("leaky_relu")
def leaky_relu(g: Emitter, node: Node) -> Value:
    slope = arguments(node)["negative_slope"]
    static_numbers([slope], "the slope")
    require(0 <= slope < math.inf, "the slope is negative or not finite")
    return g.unary("LeakyReLU", g.read(source_of(node)), negative_slope=float(slope))


@declares("elu", "celu")
def elu(g: Emitter, node: Node) -> Value:
    _, alpha, *scales = arguments(node).values()
    static_numbers([alpha, *scales], "a factor")
    require(1e-4 < alpha < 1e4 and all(x > 0 for x in scales), "XNNPACK's elu takes only positive factors")
    scale, input_scale = scales or (1, 1 / alpha)
    x = g.read(source_of(node))
    if input_scale == 1:
        return _scaled(g, g.unary("ELU", x, alpha=float(alpha)), scale)

    def by_halves(x: Value) -> Value:
        below_zero = g.unary("ELU", _scaled(g, g.clamp(x, -math.inf, 0), input_scale), alpha=float(alpha))
        return _scaled(g, g.binary("Add", g.clamp(x, 0, math.inf), below_zero), scale)

    return g.keeping_nan(x, by_halves)


@declares("prelu")
def prelu(g: Emitter, node: Node) -> Value:
    """A slope for each position along axis 1, or one for all."""
    x, slopes = g.read(node.args[0]), g.read(node.args[1])
    count = math.prod(slopes.shape)
    return g.binary("PReLU", x, g.reshape(slopes, [count, *[1] * (len(x.shape) - 2)][: len(x.shape)]))


@declares("_prelu_kernel")
def broadcast_prelu(g: Emitter, node: Node) -> Value:
    return g.binary("PReLU", g.read(node.args[0]), g.read(node.args[1]))


@declares(*CLAMPS)
def clamp(g: Emitter, node: Node) -> Value:
    """XNNPACK's clamp takes its bounds when the graph is built."""
    low, high = bounds_of(node)
    static_numbers([low, high], "a bound")
    x = g.read(source_of(node))
    if x.dtype in FLOATS:
        low, high = torch.tensor([low, high], dtype=torch.float64).to(x.dtype).tolist()
    is_constant = x.dtype in FLOATS and low == high and math.isfinite(low)
    require(low < high or is_constant, "its bounds are not in order")
    source = source_of(node)
    while only_moves(source):
        source = source_of(source)
    if name_of(source) in _PRODUCTS:  # Its own clamp has dropped any NaN that this one would.
        return g.clamp(x, low, high)
    return g.keeping_nan(x, lambda x: g.clamp(x, low, high))


@declares(*_BINARY)
def binary(g: Emitter, node: Node) -> Value:
    args, name = arguments(node), name_of(node)
    require(args.get("rounding_mode") is None, "XNNPACK's division does not round")
    require(dtype_of(node) in FLOATS, f"XNNPACK does not compute in {dtype_of(node)}")
    require(is_tensor(args["self"]) or is_tensor(args["other"]), "it has no tensor operand")
    static_numbers([alpha := args.get("alpha", 1)], "alpha")
    a, b = (
        _operand(g, args[side], node) for side in (("other", "self") if name == "rsub" else ("self", "other"))
    )
    # PyTorch keeps a number in float32. Arm's float16 division takes a small divisor for zero.
    is_exact = alpha == 1 and all(map(_is_half, (a, b))) and not (name == "div" and isinstance(b, Value))
    if dtype_of(node) == torch.float16 and not is_exact:
        a, b = (g.convert(x, torch.float32) if isinstance(x, Value) else x for x in (a, b))
    result = g.binary(_BINARY[name], a, _scaled(g, b, alpha) if isinstance(b, Value) else b * alpha)
    return g.convert(result, dtype_of(node)) if result.dtype in FLOATS else result


@declares("maximum", "minimum")
def extremum(g: Emitter, node: Node) -> Value:
    a, b = g.read(node.args[0]), g.read(node.args[1])
    return _with_nan_of(g, a, _with_nan_of(g, b, g.binary(name_of(node).capitalize(), a, b)))


@declares("_to_copy")
def cast(g: Emitter, node: Node) -> Value:
    require(dtype_of(node) in FLOATS, f"XNNPACK does not convert to {dtype_of(node)}")
    x = g.read(source_of(node))
    require(x.dtype in FLOATS, "it mixes floats with quantized tensors")
    return g.convert(x, dtype_of(node))


def _operand(g: Emitter, x: Any, node: Node) -> Value | float:
    if isinstance(x, int | float):
        return x
    constant = g.editor.constant(x) if g.editor else None
    if constant is not None and not constant.dim() and rank_of(node):  # it counts as a number
        return float(constant)
    value = g.read(x)
    return g.convert(value, dtype_of(node)) if value.dtype in FLOATS else value


def _is_half(x: Value | float) -> bool:
    """Whether float16 arithmetic sees the operand as it is, and takes no number for a rounded one or zero."""
    if isinstance(x, Value):
        return True
    return float(torch.tensor(float(x)).half()) == x and not 0 < abs(x) < torch.finfo(torch.float16).tiny


def _scaled(g: Emitter, x: Value, factor: float) -> Value:
    return x if factor == 1 else g.binary("Multiply", x, factor)
