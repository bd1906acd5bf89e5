"""Declarations of static int8: a QDQ pattern as one integer kernel, and else its conversions alone.

No operator is declared twice. The pattern's operator is emitted by its float declaration, on an emitter
that reads codes in place of their dequantized values.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from exportslim.analysis.index_maps import only_moves
from exportslim.backends.xnnpack.emitter import FLOATS, Emitter, Refused, declares, require
from exportslim.backends.xnnpack.operators.filters import scales_of
from exportslim.backends.xnnpack.subgraph import Affine, Value
from exportslim.graph.nodes import arguments, dtype_of, is_getitem, is_tensor, name_of, source_of
from exportslim.graph.sizes import Shape
from exportslim.ops.families import CATS, SPLITS

QUANTIZE, DEQUANTIZE = (f"quantized_decomposed::{way}_per_tensor" for way in ("quantize", "dequantize"))

_DEEPEST_PATTERN = 6
_TABLE_LOOKUPS = frozenset({"Sigmoid", "Tanh", "Hardswish", "LeakyReLU", "ELU", "Gelu", "ApproxGelu"})
_FILTERS = frozenset({"FullyConnected", "Conv2d", "DepthwiseConv2d", "ConvTranspose2d"})


class CodesEmitter(Emitter):
    """Also reads int8 codes, which can be moved and converted."""

    def read(self, x: Any) -> Value:
        return self.read_codes(x) if is_tensor(x) and dtype_of(x) == torch.int8 else super().read(x)

    def read_codes(self, codes: Node, wanted: Affine | None = None) -> Value:
        found = _quantization_of(codes)
        require(found, "XNNPACK does not compute in torch.int8")
        require(wanted in (None, found), "its codes are also read at another scale")
        return self.read_as(codes, found)

    def compute(self, node: Node) -> Value:
        if is_tensor(node) and dtype_of(node) == torch.int8:
            require(name_of(node) == QUANTIZE or _moves_codes(node), "XNNPACK does not compute in torch.int8")
        return super().compute(node)


class _IntegerEmitter(CodesEmitter):
    """Emits the floats between dequantizes and one quantize as integers, which are rounded once."""

    def __init__(self, outer: Emitter, output: Affine):
        super().__init__(outer.editor, outer.lacking, outer.processors)
        self._output, self._depth, self._has_rounded = output, 0, False

    def read(self, x: Any) -> Value:
        require(is_tensor(x), "an operand is not quantized")
        if name_of(x) == DEQUANTIZE:
            return self.read_codes(source_of(x), _affine_of(x))
        is_inside = (
            (len(x.users) == 1 or only_moves(x)) and x.op == "call_function" and name_of(x) != QUANTIZE
        )
        require(is_inside and self._depth < _DEEPEST_PATTERN, "an operand is not quantized")
        self._depth += 1
        value = self.compute(x)
        self._depth -= 1
        return value

    def clamp(self, x: Value, low: float, high: float) -> Value:
        require(x.quantization == self._output, "its bounds would be rounded twice")
        self._has_rounded = True
        return super().clamp(x, low, high)

    def arithmetic(self, kind: str, inputs: Sequence[Value], shape: Shape, **attributes: Any) -> Value:
        require(not self._has_rounded, "it would be rounded twice")
        require(_can_rescale(kind, inputs, self._output.scale), "XNNPACK has no integer kernel for it")
        self._has_rounded = True
        return self.append(kind, inputs, Value(shape, torch.int8, self._output), **attributes)


@declares(QUANTIZE)
def quantize(g: Emitter, node: Node) -> Value:
    output, args = _affine_of(node), arguments(node)
    low, high = args["quant_min"], args["quant_max"]
    low = -math.inf if low == -128 else (low - output.zero_point) * output.scale
    high = math.inf if high == 127 else (high - output.zero_point) * output.scale
    x = _in_integers(g, source_of(node), output) or g.read(source_of(node))
    if x.quantization != output:
        x = g.convert(g.convert(x, torch.float32), torch.int8, output)
    return g.clamp(x, low, high)


@declares(DEQUANTIZE)
def dequantize(g: Emitter, node: Node) -> Value:
    assert isinstance(g, CodesEmitter)
    require(dtype_of(node) in FLOATS, f"XNNPACK does not compute in {dtype_of(node)}")
    codes = g.read_codes(source_of(node), _affine_of(node))
    return g.convert(g.convert(codes, torch.float32), dtype_of(node))


def _in_integers(g: Emitter, x: Node, output: Affine) -> Value | None:
    """Returns None, with nothing emitted, where the float operator must run between conversions."""
    trial = _IntegerEmitter(g, output)
    try:
        result = trial.read(x)
    except Refused:
        return None
    g.operations += trial.operations
    g.reads |= trial.reads
    return result


def _can_rescale(kind: str, inputs: Sequence[Value], scale: float) -> bool:
    """XNNPACK's integer kernels rescale in fixed point, each over a range of its own."""
    given = [x.quantization.scale for x in inputs if isinstance(x.quantization, Affine) and x.load is None]
    if kind in ("Add", "Subtract"):
        return all(2**-10 <= each / scale < 2**8 for each in given)
    if kind == "Multiply":
        return 2**-16 <= math.prod(given) / scale < 2**8
    if kind in _FILTERS:
        ratios = scales_of(inputs[1]) * given[0] / scale
        return bool(((ratios >= 2**-32) & (ratios < 2**8)).all())
    return kind in (*_TABLE_LOOKUPS, "GlobalAvgPooling2d") and 2**-7 <= given[0] / scale < 2**7


def _affine_of(conversion: Node) -> Affine:
    affine = _static_affine(conversion)
    require(affine, "XNNPACK's activations are int8, at a positive scale that is known at export")
    assert affine
    return affine


def _static_affine(conversion: Node) -> Affine | None:
    args = arguments(conversion)
    scale, zero_point = args["scale"], args["zero_point"]
    if any(isinstance(value, Node) for value in list(args.values())[1:]) or args["dtype"] != torch.int8:
        return None
    return Affine(float(scale), zero_point) if 1e-30 < scale < 1e30 and -128 <= zero_point <= 127 else None


def _moves_codes(node: Node) -> bool:
    return only_moves(node) or name_of(node) in ("clone", *CATS, *SPLITS)


def _quantization_of(codes: Node) -> Affine | None:
    """XNNPACK gives each int8 tensor one scale: that of its quantize, or else of its first dequantize."""
    while _moves_codes(codes) or (is_getitem(codes) and name_of(source_of(codes)) in SPLITS):
        codes = codes.all_input_nodes[0]
    if name_of(codes) == QUANTIZE:
        return _static_affine(codes)
    waiting = list(codes.users)
    for user in waiting:
        if name_of(user) == DEQUANTIZE:
            return _static_affine(user)
        if _moves_codes(user):
            waiting += user.users
    return None
