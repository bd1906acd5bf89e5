"""Inputs whose example is transposed in memory.

The runtime copies an input's bytes without looking at their order, and an application hands it contiguous
ones. So the file takes such an input contiguous, whatever strides the example happened to have.
"""

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.analysis.aliases import Storages
from exportslim.graph import strides
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import is_tensor, placeholders, shape_of, value_of


def with_inputs_in_order(program: ExportedProgram) -> ExportedProgram:
    """Return the program with contiguous inputs in place of transposed ones. One that it writes stays."""
    names = {node.name for node in placeholders(program.graph) if _is_transposed(node)}
    if not (names := names.intersection(program.graph_signature.user_inputs)):
        return program
    editor = Editor(program)
    storages, results = Storages(editor.module.graph), {spec.target for spec in editor.output_specs}
    first_call = next(node for node in editor.module.graph.nodes if node.op != "placeholder")
    for node in placeholders(editor.module.graph):
        if node.name in names - results and not storages.is_written(node):
            readers, order = list(node.users), strides.order_of_all_axes(value_of(node))
            editor.set_value(node, editor.blank(value_of(node), shape_of(node)))
            # The readers were traced with the old strides. The optimizer drops this copy if they do not care.
            builder = Builder(editor, first_call)
            copy = builder.clone(builder.call(torch.ops.aten.permute.default, node, order))
            copy = builder.call(
                torch.ops.aten.permute.default, copy, [order.index(d) for d in range(len(order))]
            )
            for reader in readers:
                reader.replace_input_with(node, copy)
    return editor.finish_program()


def _is_transposed(node: Node) -> bool:
    if not is_tensor(node) or strides.is_channels_last(example := value_of(node)):
        return False
    return strides.memory_order(example) != sorted(strides.memory_order(example))
