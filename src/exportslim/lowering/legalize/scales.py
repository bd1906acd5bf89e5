"""Per-channel parameters in the dtypes that the runtime's quantize kernel takes. On others it aborts."""

from collections.abc import Collection

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.graph.builder import Builder
from exportslim.graph.control_flow import nodes_at_any_depth
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import arguments, name_of, source_of

_DTYPES = {"scales": torch.float64, "zero_points": torch.int64}


def with_wide_scales(program: ExportedProgram, written: Collection[str]) -> ExportedProgram:
    """Widening is exact. A weight's parameters stay as they are, for the backend that takes it."""
    if not any(map(_quantizes_channels, nodes_at_any_depth(program.graph_module))):
        return program
    editor = Editor(program, written)
    for node in list(filter(_quantizes_channels, editor.nodes())):
        if editor.constant(source_of(node)) is not None:
            continue
        for name, dtype in _DTYPES.items():
            given = arguments(node)[name]
            if (values := editor.constant(given)) is not None and values.dtype != dtype:
                node.replace_input_with(given, Builder(editor, node).constant(values.to(dtype)))
    return editor.finish_program()


def _quantizes_channels(node: Node) -> bool:
    return name_of(node) == "quantized_decomposed::quantize_per_channel"
