"""Declarations of matrix products."""

from typing import Any

import torch
from torch.fx import Node

from exportslim.backends.xnnpack.emitter import FLOATS, Emitter, declares, require
from exportslim.backends.xnnpack.operators.filters import filtered, unquantized
from exportslim.backends.xnnpack.rewrites.arithmetic import has_factors
from exportslim.backends.xnnpack.subgraph import Affine, Dynamic, Value
from exportslim.backends.xnnpack.weights import Weight, weight_of
from exportslim.graph import sizes
from exportslim.graph.nodes import arguments, dtype_of, name_of, rank_of, shape_of, source_of
from exportslim.ops.families import PERMUTES, is_reshape, order_of

_TRANSPOSE_SECOND = 1


@declares("linear")
def linear(g: Emitter, node: Node) -> Value:
    x, matrix, bias = arguments(node).values()
    require(rank_of(matrix) == 2, "its weight is no matrix")
    return _product(g, node, x, matrix, bias, is_transposed=True)


@declares("mm", "bmm", "matmul")
def matmul(g: Emitter, node: Node) -> Value:
    left, right, *dtype = arguments(node).values()
    require(not dtype and rank_of(right) >= 2, "it multiplies by a vector, or changes the dtype")
    return _product(g, node, left, right, None, is_transposed=False)


@declares("addmm")
def addmm(g: Emitter, node: Node) -> Value:
    args = arguments(node)
    require(not has_factors(node), "XNNPACK's products have no factors")
    return _product(g, node, args["mat1"], args["mat2"], args["self"], is_transposed=False)


def _product(g: Emitter, node: Node, left: Node, right: Node, addend: Any, is_transposed: bool) -> Value:
    """``left @ right + addend``, with ``right`` given as its transpose if ``is_transposed``."""
    require(dtype_of(node) in FLOATS, f"XNNPACK does not compute in {dtype_of(node)}")
    weight = weight_of(g, right) if rank_of(right) == 2 else None
    if weight is None:
        product = _batched(g, node, left, right, is_transposed)
    else:
        weight = weight if is_transposed else weight.permute([1, 0])
        x = _input_for(g, left, weight)
        # The kernel for floats with int8 weights would multiply a bias by their scales too.
        takes_bias = x.quantization is not None or not _stays_in_integers(weight)
        is_bias = takes_bias and addend is not None and shape_of(addend) == shape_of(node)[-1:]
        bias = weight_of(g, addend) if is_bias else None
        product, addend = _by_weight(g, node, x, weight, bias), None if bias else addend
    return product if addend is None else g.binary("Add", product, g.read(addend))


def _input_for(g: Emitter, left: Node, weight: Weight) -> Value:
    """Return the left operand, as dynamic int8 if it is rounded so and the weight has a kernel for that."""
    has_kernel = weight.is_int4_matrix or weight.is_int8_by_channel()
    if has_kernel and (floats := _rounded_by_row(left)) is not None:
        return g.convert(g.reshape(g.read(floats), shape_of(left)), torch.int8, Dynamic(1))
    return g.read(left)


def _stays_in_integers(weight: Weight) -> bool:
    """Codes are never stored as floats, which would swell the file, unless XNNPACK cannot read them."""
    return weight.scales is not None and weight.bits <= 8


def _by_weight(g: Emitter, node: Node, x: Value, weight: Weight, bias: Weight | None) -> Value:
    """Return ``x @ weight.T + bias``."""
    if isinstance(x.quantization, Dynamic):
        filter_ = weight.as_int4() if weight.is_int4_matrix else weight.as_int8()
    elif isinstance(x.quantization, Affine):
        require(weight.scales is not None, "it mixes floats with quantized tensors")
        filter_ = weight.as_int8(may_be_affine=True)
    elif not _stays_in_integers(weight):
        filter_ = weight.as_filter(x.dtype)
    elif x.dtype == torch.float32 and weight.is_int8_by_channel():
        filter_ = weight.as_int8()
    else:
        return _multiplied(g, node, x, g.convert(_dequantized(g, weight), x.dtype), is_transposed=True)
    return filtered(g, "FullyConnected", x, filter_, bias, shape_of(node), dtype_of(node))


def _dequantized(g: Emitter, weight: Weight) -> Value:
    """Emit the floats of a matrix whose codes no kernel reads. They are made again in each call."""
    assert weight.scales is not None
    require(weight.data_file is None, "no kernel reads its weight's codes, and they are in a data file")
    (rows, columns), (down, across) = weight.data.shape, weight.scales.shape
    codes = g.constant(weight.data.reshape(down, rows // down, across, columns // across))
    codes.quantization = Affine(1.0)
    scales = g.constant(weight.scales[:, None, :, None])
    return g.reshape(g.binary("Multiply", g.convert(codes, torch.float32), scales), [rows, columns])


def _rounded_by_row(x: Node) -> Node | None:
    while is_reshape(x) and rank_of(source_of(x)) and sizes.same(shape_of(x)[-1], shape_of(source_of(x))[-1]):
        x = source_of(x)
    return unquantized(x, axes=1)


def _batched(g: Emitter, node: Node, left: Node, right: Node, is_transposed: bool) -> Value:
    *batch, rows, columns = range(rank_of(right))
    if name_of(right) in PERMUTES and order_of(right) == [*batch, columns, rows]:
        right, is_transposed = source_of(right), not is_transposed
    return _multiplied(g, node, g.read(left), g.read(right), is_transposed)


def _multiplied(g: Emitter, node: Node, a: Value, b: Value, is_transposed: bool) -> Value:
    require(a.dtype in FLOATS, "XNNPACK multiplies quantized tensors only by a weight")
    flags, shape = _TRANSPOSE_SECOND if is_transposed else 0, shape_of(node)
    if len(a.shape) == 1:
        a, shape = g.reshape(a, [1, *a.shape]), [*shape[:-1], 1, shape[-1]]
    return g.reshape(g.arithmetic("BatchMatrixMultiply", [a, b], shape, flags=flags), shape_of(node))
