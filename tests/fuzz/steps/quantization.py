"""Steps in the form that a quantizer leaves: dequantize, operator, quantize."""

import torch

from tests.fuzz.steps import step
from tests.fuzz.steps.arithmetic import binary, unary
from tests.fuzz.steps.layers import convolution, linear
from tests.fuzz.steps.modules import convolution_block, perceptron
from tests.fuzz.steps.movement import cut, permute, repeat, reshape
from tests.fuzz.writer import is_static, require

_RANGES = ("-128, 127, torch.int8", "-128, 127, torch.int8", "0, 255, torch.uint8", "-4, 3, torch.int8")


def _parameters(w):
    """Each scale is an odd number of sixteenths, so that few values fall halfway between two levels."""
    return f"{w.pick([5 / 16, 7 / 16, 3 / 16])}, {w.pick([0, 2])}, {w.pick(_RANGES)}"


def _quantized(w, x, parameters):
    """Integer kernels break ties their own way, so there are none."""
    scale = float(parameters.partition(",")[0])
    require(all((((tensor / scale).frac().abs() - 0.5).abs() > 0.01).all() for tensor in x.tensors))
    return w.let(f"Q.quantize_per_tensor({x}, {parameters})")


def _dequantized(w, codes, parameters):
    return w.let(f"Q.dequantize_per_tensor({codes}, {parameters})")


def _per_channel(w, size, axis, sign="-"):
    require(is_static(size))
    scales = w.stored(f"2.0 ** {sign}positions(1, [{size}], 3)")
    return f"{scales}, {w.stored(f'torch.zeros({size}, dtype=torch.int64)')}, {axis}, -128, 127, torch.int8"


def _layer(w, x):
    require(x.rank > 1)
    convolves, width = x.rank == 4 and w.chance(2), w.pick([4, 3, 6])
    codes = w.weight([width, x.shape[1], 1, 1] if convolves else [width, x.shape[-1]], torch.int8)
    if w.chance(2):
        weight = f"Q.dequantize_per_channel({codes}, {_per_channel(w, width, 0, sign='')})"
    else:
        weight = f"Q.dequantize_per_tensor({codes}, 1.0, 0, -127, 127, torch.int8)"
    return w.let(f"F.{'conv2d' if convolves else 'linear'}({x}, {weight}){w.pick(['', '.relu()'])}")


@step(5)
def qdq_patterns(w):
    parameters = _parameters(w)
    codes = _quantized(w, w.floats(), parameters)
    for _ in range(w.number(1, 3)):
        codes = w.pick([permute, cut])(w, codes) if w.chance(6) else codes
        x = _dequantized(w, codes, parameters)
        x = w.pick([permute, cut, _layer, reshape, unary, binary, repeat, lambda _, x: x])(w, x)
        parameters = _parameters(w) if w.chance(3) else parameters
        codes = _quantized(w, x, parameters)
    _dequantized(w, codes, parameters)


@step(1)
def quantized_by_channel(w):
    x = w.floats()
    axis = w.axis(x) % x.rank
    parameters = _per_channel(w, x.shape[axis], axis)
    for _ in range(w.number(1, 2)):
        x = w.let(f"Q.dequantize_per_channel(Q.quantize_per_channel({x}, {parameters}), {parameters})")


def _wide_layers(w):
    """A group of 4-bit weights has 32 inputs, and a narrow layer is not worth quantizing."""
    x = w.input([*(w.extent() for _ in range(w.number(1, 2))), w.pick([32, 64])])
    for _ in range(w.number(1, 2)):
        x = w.let(f"{linear(w, x, w.pick([32, 24, 64]))} * 0.25")


def _wide_table(w):
    w.let(f"F.embedding({w.given('positions(seed, [2, 3], 20)')}, {w.weight([20, 32])})")


def layer_to_quantize(w):
    w.pick([_wide_layers, _wide_layers, _wide_table, linear, convolution, perceptron, convolution_block])(w)
