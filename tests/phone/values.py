"""The bytes in which calls go to ``runner.cpp`` and answers come back. That file describes the format."""

import math
import struct

import torch

# ExecuTorch's numbers for dtypes, and the runner's tags for what is no tensor.
_DTYPES = {
    0: torch.uint8,
    1: torch.int8,
    2: torch.int16,
    3: torch.int32,
    4: torch.int64,
    5: torch.float16,
    6: torch.float32,
    7: torch.float64,
    9: torch.complex64,
    11: torch.bool,
    15: torch.bfloat16,
}
_TAGS = {dtype: tag for tag, dtype in _DTYPES.items()}
_SCALARS = {-1: (int, "<q"), -2: (float, "<d"), -3: (bool, "<q"), -4: (type(None), "<q")}


def encoded_call(method, inputs):
    name = method.encode()
    return _words(len(name)) + name + _words(len(inputs)) + b"".join(map(_encoded, inputs))


def read_word(read):
    """``read`` returns as many bytes of the answer as it is asked for."""
    return struct.unpack("<q", read(8))[0]


def read_values(read):
    return [_read_value(read) for _ in range(read_word(read))]


def _read_value(read):
    tag = read_word(read)
    if tag in _SCALARS:
        kind, form = _SCALARS[tag]
        (number,) = struct.unpack(form, read(8))
        return None if kind is type(None) else kind(number)
    sizes = [read_word(read) for _ in range(read_word(read))]
    order = [read_word(read) for _ in sizes]
    tensor = torch.empty_permuted(sizes, order, dtype=_DTYPES[tag])
    if size := math.prod(sizes) * tensor.itemsize:
        _memory_of(tensor).copy_(torch.frombuffer(bytearray(read(size)), dtype=torch.uint8))
    return tensor


def _encoded(value):
    for tag, (kind, form) in _SCALARS.items():
        if type(value) is kind:
            return _words(tag) + struct.pack(form, value or 0)
    order = range(value.dim()) if value.is_contiguous() else value.dim_order()
    value = torch.empty_permuted(value.shape, tuple(order), dtype=value.dtype).copy_(value)
    data = _memory_of(value.detach()).numpy().tobytes()
    return _words(_TAGS[value.dtype], value.dim(), *value.shape, *order) + data


def _words(*words):
    return struct.pack(f"<{len(words)}q", *words)


def _memory_of(dense):
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)
