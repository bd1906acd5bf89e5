"""Quantized weights in forms that the runtime can hold and read.

embedding(dequantize(codes), indices)  ->  dequantize(embedding(codes, indices))

So a table stays in integers, and only the rows that are looked up become floats. That takes portable
kernels alone, and reads the bytes that a delegate reads for a tied linear layer.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.driver.cleanup import erase_unused
from exportslim.graph.builder import Builder
from exportslim.graph.control_flow import nodes_at_any_depth
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import arguments, dtype_of, name_of, shape_of, source_of
from exportslim.ops import effects
from exportslim.ops.qdq import NIBBLE_OFFSET, is_dequantize, is_quantized, packed_nibbles
from exportslim.ops.scaling import scaling_of

aten = torch.ops.aten


def with_quantized_lookups(program: ExportedProgram) -> ExportedProgram:
    """Return the program with each lookup in a quantized table done on its integers."""
    has_lookup = any(name_of(node) == "embedding" for node in nodes_at_any_depth(program.graph_module))
    if not has_lookup or not is_quantized(program):
        return program
    editor = Editor(program)
    for lookup in [node for node in editor.nodes() if name_of(node) == "embedding"]:
        dequantize = editor.outermost(source_of(lookup))
        if table := _table_of(editor, dequantize):
            editor.replace(lookup, _rows_of(table, Builder(editor, lookup), lookup))
            erase_unused(editor, [lookup], lambda x: is_dequantize(x) or effects.is_pure(x))
    return editor.finish_program()


@dataclass(frozen=True)
class _Table:
    """``scales`` and ``zero_points`` are ``[rows, groups]``, or ``[1, 1]`` for the whole table."""

    node: Node
    codes: Tensor
    scales: Tensor
    zero_points: Tensor | None

    @property
    def fits_nibbles(self) -> bool:
        low, high = self.codes.aminmax()
        return self.codes.shape[1] % 2 == 0 and int(low) >= -NIBBLE_OFFSET and int(high) < NIBBLE_OFFSET


def _table_of(editor: Editor, dequantize: Node) -> _Table | None:
    if not is_dequantize(dequantize) or (codes := editor.constant(source_of(dequantize))) is None:
        return None
    if codes.is_floating_point() or (scaling := scaling_of(dequantize, editor.constant)) is None:
        return None
    is_by_row = len(scaling.scales) == len(codes) or scaling.scales.numel() == 1
    return _Table(source_of(dequantize), codes, *scaling) if is_by_row else None


def _rows_of(table: _Table, build: Builder, lookup: Node) -> Node:
    indices = arguments(lookup)["indices"]

    def looked_up(values: Tensor) -> Node:
        rows = build.call(aten.embedding.default, build.constant(values, table.node), indices)
        return rows if values.dtype == torch.float32 else build.cast(rows, torch.float32)

    def for_each_group(values: Tensor) -> Node:
        if len(values) == 1:
            return build.constant(values.float().view(-1, 1))
        return build.reshape(looked_up(values), [*shape_of(indices), values.shape[1], 1])

    if table.fits_nibbles:
        packed = build.call(
            aten.embedding.default, build.constant(packed_nibbles(table.codes), table.node), indices
        )
        rows = build.call(
            aten.embedding.default, build.constant(_both_nibbles()), build.cast(packed, torch.int64)
        )
    else:
        rows = looked_up(table.codes)
    groups = table.scales.shape[1]
    rows = build.reshape(rows, [*shape_of(indices), groups, table.codes.shape[1] // groups])
    if table.zero_points is not None:
        rows = build.call(aten.sub.Tensor, rows, for_each_group(table.zero_points))
    is_short = torch.equal(table.scales.bfloat16().float(), table.scales)
    rows = build.call(
        aten.mul.Tensor, rows, for_each_group(table.scales.bfloat16() if is_short else table.scales)
    )
    rows = build.reshape(rows, shape_of(lookup))
    return rows if dtype_of(lookup) == torch.float32 else build.cast(rows, dtype_of(lookup))


def _both_nibbles() -> Tensor:
    """Return the two codes in each byte. Looking them up is faster than the portable kernels' arithmetic."""
    every_byte = torch.arange(256)
    return torch.stack([every_byte % 16, every_byte // 16], dim=1).float() - NIBBLE_OFFSET
