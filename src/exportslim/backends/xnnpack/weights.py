"""Finding the stored tensor behind a filter or a bias, past its transposes and its dequantize."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from exportslim.backends.xnnpack.emitter import Emitter, require
from exportslim.backends.xnnpack.subgraph import Affine, DataFile, Scales, Value
from exportslim.graph import sizes
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import arguments, dtype_of, is_tensor, name_of, shape_of, source_of
from exportslim.ops.families import PERMUTES, is_reshape, order_of
from exportslim.ops.half import HALVES, MAY_BE_HALF, fits_float16, is_widening
from exportslim.ops.qdq import is_dequantize, packed_nibbles
from exportslim.ops.scaling import by_block, scaling_of

_GROUP_MULTIPLE = 32


@dataclass(frozen=True)
class Weight:
    """A stored tensor, or symmetric integer codes with a scale for each block.

    Attributes:
        scales: Of the codes' rank. Each of its sizes divides theirs.
        bits: The fewest that the declared range of the codes needs, of 4, 8 and 32.
        may_be_half: Whether float32 data came from 16 bits, and so may be stored in them again.
    """

    data: torch.Tensor
    data_file: DataFile | None = None
    scales: torch.Tensor | None = None
    bits: int = 32
    may_be_half: bool = False

    def permute(self, order: Sequence[int]) -> "Weight":
        scales = None if self.scales is None else self.scales.permute(*order)
        return replace(self, data=self.data.permute(*order), scales=scales)

    def dequantized(self) -> torch.Tensor:
        return self.data if self.scales is None else by_block(torch.mul, self.data, self.scales)

    def is_int8_by_channel(self, axis: int = 0) -> bool:
        """Whether these are codes of eight bits at most, with one scale for each channel or for all."""
        if self.scales is None or self.bits > 8:
            return False
        return self.scales.numel() == self.scales.shape[axis] in (1, self.data.shape[axis])

    @property
    def is_int4_matrix(self) -> bool:
        """Whether these are 4-bit codes with a scale for each row, or for each group that XNNPACK takes."""
        if self.scales is None or self.bits > 4:
            return False
        (rows, columns), (scaled_rows, groups) = self.data.shape, self.scales.shape
        return scaled_rows in (1, rows) and columns // groups % (2 if groups == 1 else _GROUP_MULTIPLE) == 0

    def as_floats(self, dtype: torch.dtype) -> Value:
        return Value(self.data.shape, dtype, None, lambda: self.dequantized().to(dtype), self.data_file)

    def as_filter(self, dtype: torch.dtype, axis: int = 0) -> Value:
        """Return floats for a layer that computes in ``dtype``. Its output channels lie along ``axis``.

        XNNPACK widens a float16 filter once, as it packs it, so 16-bit weights stay so in the file.
        """
        is_half = self.scales is None and (self.may_be_half or self.data.dtype in HALVES)
        may_narrow = is_half and dtype == torch.float32 and not (self.data_file or self.data.is_meta)
        return self.as_floats(torch.float16 if may_narrow and fits_float16(self.data, axis) else dtype)

    def as_int8(self, axis: int = 0, may_be_affine: bool = False) -> Value:
        """Return the codes with a scale for each output channel, which lie along ``axis``."""
        assert self.scales is not None
        require(self.is_int8_by_channel(axis), "its weight is not int8 with a scale for each output channel")
        by_channel = Scales(self.scales.flatten().expand(self.data.shape[axis]), axis)
        scales = Affine(float(self.scales)) if may_be_affine and self.scales.numel() == 1 else by_channel
        return Value(self.data.shape, torch.int8, scales, lambda: self.data, self.data_file)

    def as_int4(self) -> Value:
        assert self.scales is not None
        (rows, columns), groups = self.data.shape, self.scales.shape[1]
        scales = Scales(
            self.scales.expand(rows, groups), 0, columns // groups if groups > 1 else None, bits=4
        )
        return Value(self.data.shape, torch.int8, scales, lambda: packed_nibbles(self.data), self.data_file)


def weight_of(emitter: Emitter, node: object) -> Weight | None:
    """Return None for a tensor that is computed at run time, or quantized as XNNPACK cannot read."""
    if not isinstance(node, Node) or not is_tensor(node) or not sizes.is_static(*shape_of(node)):
        return None
    if emitter.editor is None:
        return Weight(torch.empty(shape_of(node), dtype=dtype_of(node), device="meta"))
    return _stored(emitter.editor, node)


def _stored(editor: Editor, node: Node) -> Weight | None:
    if (tensor := editor.stored(node)) is not None:
        tag, custom = editor.external_tag(node), node.meta.get("custom", {})
        name = editor.state_name(node) if custom.get("external_by_name") else None
        return Weight(
            tensor.detach(), DataFile(tag, name) if tag else None, may_be_half=MAY_BE_HALF in custom
        )
    is_permute = name_of(node) in PERMUTES
    if not (is_permute or is_reshape(node) or is_dequantize(node) or is_widening(node) or _is_copy(node)):
        return None
    if (weight := _stored(editor, source_of(node))) is None:
        return None
    if is_dequantize(node):
        return _with_scales(editor, node, weight)
    if is_widening(node):
        return weight
    if dtype_of(node) != dtype_of(source_of(node)):  # whoever reads these floats applies the scales
        return replace(weight, scales=torch.ones([1] * weight.data.dim()), bits=8)
    return weight.permute(order_of(node)) if is_permute else _reshaped(weight, shape_of(node))


def _is_copy(node: Node) -> bool:
    """Whether the node keeps its operand's values: a clone, or a cast of int8 to floats."""
    if name_of(node) in ("to", "_to_copy", "_to_dim_order_copy"):
        return dtype_of(source_of(node)) == torch.int8 and dtype_of(node).is_floating_point
    return name_of(node) == "clone"


def _reshaped(weight: Weight, shape: Sequence[int]) -> Weight | None:
    if weight.scales is None:
        return replace(weight, data=weight.data.reshape(shape))
    long_axes = [
        (size, blocks)
        for size, blocks in zip(weight.data.shape, weight.scales.shape, strict=True)
        if size > 1
    ]
    if [size for size, _ in long_axes] != [size for size in shape if size > 1]:
        return None
    blocks = [long_axes.pop(0)[1] if size > 1 else 1 for size in shape]
    return replace(weight, data=weight.data.reshape(shape), scales=weight.scales.reshape(blocks))


def _with_scales(editor: Editor, dequantize: Node, codes: Weight) -> Weight | None:
    if codes.data.is_floating_point() or (scaling := scaling_of(dequantize, editor.stored)) is None:
        return None
    (scales, zero_points), args = scaling, arguments(dequantize)
    if not bool((scales >= torch.finfo(torch.float32).tiny).all() and scales.isfinite().all()):
        return None
    if zero_points is None:
        return replace(codes, scales=scales, bits=_bits(codes.data, args["quant_min"], args["quant_max"]))
    # XNNPACK's weights have no zero point. The difference often fits eight bits all the same.
    data = by_block(torch.sub, codes.data.int(), zero_points)
    fits = int(data.min()) >= -128 and int(data.max()) <= 127
    return replace(codes, data=data.to(torch.int8) if fits else data, scales=scales, bits=8 if fits else 32)


def _bits(codes: torch.Tensor, low: object, high: object) -> int:
    if codes.dtype != torch.int8:
        return 32
    is_declared_narrow = isinstance(low, int) and isinstance(high, int) and low >= -8 and high <= 7
    return 4 if is_declared_narrow and int(codes.min()) >= -8 and int(codes.max()) <= 7 else 8
