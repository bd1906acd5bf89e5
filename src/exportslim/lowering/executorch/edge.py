"""From ATen to the edge dialect, and the user's passes there."""

from collections.abc import Sequence
from typing import Any

import torch
from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from executorch.exir.pass_manager import ExportedProgramPassManager
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.graph import strides
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import name_of, operator_of, substitute, tensors_of, value_of
from exportslim.graph.private import fake_mode_of, is_higher_order
from exportslim.lowering.executorch import private
from exportslim.lowering.private import forget_unbound_symbols
from exportslim.ops import effects

aten = torch.ops.aten


def in_edge_dialect(
    program: ExportedProgram, config: EdgeCompileConfig, partitioners: Sequence[Any] = ()
) -> ExportedProgram:
    """Convert a program, without ExecuTorch's two retraces if nothing is left to decompose."""
    forget_unbound_symbols(fake_mode_of([x for node in program.graph.nodes for x in tensors_of(node)]))
    if partitioners or config.preserve_ops or not all(map(_is_final, program.graph.nodes)):
        return private.decomposed_edge_program(_with_attention_in_order(program), config, partitioners)
    return private.edge_program(_with_views(program), config)


def transformed(
    program: ExportedProgram, passes: Sequence[Any], config: EdgeCompileConfig
) -> ExportedProgram:
    """Run passes as ``to_edge_transform_and_lower`` runs its ``transform_passes``."""
    edge = EdgeProgramManager(program, compile_config=config).transform(as_passes(passes))
    return private.with_tensors_lifted(edge.exported_program())


def as_passes(given: Sequence[Any]) -> list[Any]:
    return [_AsOnePass(each) if isinstance(each, ExportedProgramPassManager) else each for each in given]


class _AsOnePass(ExportedProgramPassBase):
    """Wraps a pass manager, which in a list of passes would be handed a graph and not the program."""

    def __init__(self, manager: ExportedProgramPassManager):
        self._manager = manager

    def call(self, program: ExportedProgram) -> ExportedProgramPassResult:
        return self._manager(program)


def _is_final(node: Node) -> bool:
    """Whether ExecuTorch's decomposition would leave the node as it is, or only make a view of it."""
    if (operator := operator_of(node)) is None:
        return node.target is executorch_call_delegate or not is_higher_order(node.target)
    if operator in (aten.reshape.default, aten.item.default):
        return True
    return name_of(node).startswith("sym_") or not (
        private.is_decomposed(operator) or effects.written_by(node)
    )


def _with_attention_in_order(program: ExportedProgram) -> ExportedProgram:
    """Copy each contiguous result of attention. Torch's decomposition permutes it, and a view then fails."""
    attention = aten.scaled_dot_product_attention.default
    if not program.graph.find_nodes(op="call_function", target=attention):
        return program
    editor = Editor(program)
    for node in editor.module.graph.find_nodes(op="call_function", target=attention):
        if strides.is_contiguous(value_of(node)):
            copy = Builder(editor, node.next, node).clone(node)
            substitute(node, copy)
    return editor.finish_program()


def _with_views(program: ExportedProgram) -> ExportedProgram:
    """Spell reshapes as the edge dialect does, where a view is a copy and takes any strides."""
    editor = Editor(program)
    for node in editor.module.graph.find_nodes(op="call_function", target=aten.item.default):
        node.target = aten._local_scalar_dense.default
    for node in editor.module.graph.find_nodes(op="call_function", target=aten.reshape.default):
        node.target = aten.view_copy.default
    return editor.finish_program()
