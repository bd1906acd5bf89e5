"""Declarations of powers, roots and the logarithm. They compute in float32."""

import functools
import math

import torch
from torch.fx import Node

from exportslim.analysis.index_maps import only_moves
from exportslim.backends.xnnpack.emitter import Emitter, declares, require
from exportslim.backends.xnnpack.rewrites.arithmetic import WHOLE_EXPONENTS, exponent_of, whole_power
from exportslim.backends.xnnpack.subgraph import Value
from exportslim.graph.nodes import arguments, dtype_of, is_tensor, name_of, source_of

_HUGE = 2.0**64


@declares("log")
def log(g: Emitter, node: Node) -> Value:
    """XNNPACK's logarithm overflows near the largest float, and may make a number of NaN or infinity."""

    def of_factors(x: Value) -> Value:
        low, high = _factors(g, x)
        finite = g.clamp(high, 1, _HUGE)
        excess = g.binary("Subtract", high, finite)  # This is zero, unless ``high`` is NaN or infinite.
        return g.binary("Add", g.binary("Add", g.unary("Log", low), g.unary("Log", finite)), excess)

    return g.in_float32(g.read(source_of(node)), of_factors)


@declares("pow", "reciprocal", "sqrt", "rsqrt")
def power(g: Emitter, node: Node) -> Value:
    """It takes only the exponents that eager PyTorch computes in this very way."""
    exponent = exponent_of(node)
    require(exponent in (*WHOLE_EXPONENTS, 0.5, -0.5), "XNNPACK has no pow")
    source = source_of(node)  # Only now is it known to be a tensor.

    def raised(x: Value) -> Value:
        invert = functools.partial(g.binary, "Div", 1)
        if exponent in WHOLE_EXPONENTS:
            return whole_power(x, exponent, functools.partial(g.binary, "Multiply"), invert)
        if exponent < 0 and _is_positive(g, source):  # This kernel refines an estimate, which fails for zero.
            return g.unary("ReciprocalSquareRoot", x)
        return _root(g, x) if exponent > 0 else invert(_root(g, x))

    return g.in_float32(g.read(source), raised)


def _root(g: Emitter, x: Value) -> Value:
    if not g.processors.roots_are_estimated:
        return g.unary("SquareRoot", x)
    low, high = _factors(g, x)
    of_high = g.binary("Div", high, g.unary("SquareRoot", g.clamp(high, 1, _HUGE)))  # infinite if ``high`` is
    return g.binary("Multiply", g.unary("SquareRoot", low), of_high)


def _factors(g: Emitter, x: Value) -> tuple[Value, Value]:
    """Return two factors of ``x`` that are far from the largest float. As a rule they are ``x`` and one."""
    return g.clamp(x, -math.inf, _HUGE), g.clamp(g.binary("Multiply", x, 1 / _HUGE), 1, math.inf)


def _is_positive(g: Emitter, x: Node) -> bool:
    """Whether this is a sum of squares plus a positive number, as under the root of a norm."""
    while only_moves(x):
        x = source_of(x)
    if name_of(x) != "add" or arguments(x)["alpha"] != 1:
        return False
    squares, epsilon, _ = arguments(x).values()
    if (constant := g.editor.constant(epsilon) if g.editor else None) is not None:
        epsilon = float(constant.min())
    while is_tensor(squares) and (only_moves(squares) or name_of(squares) in ("mean", "sum")):
        squares = source_of(squares)
    if not is_tensor(squares) or not isinstance(epsilon, float) or epsilon < torch.finfo(dtype_of(x)).tiny:
        return False
    name = name_of(squares)
    return (name == "mul" and squares.args[0] is squares.args[1]) or (name == "pow" and squares.args[1] == 2)
