"""Quantize and dequantize, written short."""

import torch

_OPS, _INT8 = torch.ops.quantized_decomposed, (-128, 127, torch.int8)
Q, DQ = "quantized_decomposed::quantize_per_tensor", "quantized_decomposed::dequantize_per_tensor"


def codes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def q(x, scale=0.05, limits=_INT8):
    return _OPS.quantize_per_tensor(x, scale, 1, *limits)


def dq(x, scale=0.05, limits=_INT8):
    return _OPS.dequantize_per_tensor(x, scale, 1, *limits)


def q_channels(x, scales, zeros, axis):
    return _OPS.quantize_per_channel(x, scales, zeros, axis, *_INT8)


def dq_channels(x, scales, zeros, axis):
    return _OPS.dequantize_per_channel(x, scales, zeros, axis, *_INT8)


def channel_parameters(channels):
    return {"scales": torch.rand(channels) / 10 + 0.01, "zeros": torch.randint(-3, 4, (channels,))}
