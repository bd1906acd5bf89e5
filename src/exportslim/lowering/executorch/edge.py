"""From ATen to the edge dialect, without ExecuTorch's two retraces where nothing is left to decompose."""

from collections.abc import Mapping

import torch
from executorch.exir import EdgeProgramManager, to_edge_transform_and_lower
from executorch.exir.delegate import executorch_call_delegate
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.graph.editor import Editor
from exportslim.graph.nodes import name_of, operator_of
from exportslim.lowering import private
from exportslim.lowering.request import Request
from exportslim.lowering.routes import Plan
from exportslim.ops import effects

aten = torch.ops.aten


def to_edge_and_delegate(request: Request, plans: Mapping[str, Plan]) -> EdgeProgramManager:
    programs = private.TracedInTurn({name: plan.program for name, plan in plans.items()})
    passes = {name: plan.passes for name, plan in plans.items()}
    config = request.compile_config
    if config.preserve_ops or not all(map(_is_ready, plans.values())):
        partitioners = {name: plan.partitioners for name, plan in plans.items()}
        return to_edge_transform_and_lower(programs, passes, partitioners, request.constant_methods, config)
    converted = {name: private.edge_program(_with_views(each), config) for name, each in programs.items()}
    return EdgeProgramManager(converted, request.constant_methods, config).transform(passes)


def _is_ready(plan: Plan) -> bool:
    return not plan.partitioners and all(map(_is_final, plan.program.graph.nodes))


def _is_final(node: Node) -> bool:
    """Whether ExecuTorch's decomposition would leave the node as it is, or only make a view of it."""
    if (operator := operator_of(node)) is None:
        return node.target is executorch_call_delegate or not private.is_higher_order(node.target)
    if operator in (aten.reshape.default, aten.item.default):
        return True
    return name_of(node).startswith("sym_") or not (
        private.is_decomposed(operator) or effects.written_by(node)
    )


def _with_views(program: ExportedProgram) -> ExportedProgram:
    """In the edge dialect a view is a copy, and takes any strides."""
    editor = Editor(program)
    for node in editor.module.graph.find_nodes(op="call_function", target=aten.item.default):
        node.target = aten._local_scalar_dense.default
    for node in editor.module.graph.find_nodes(op="call_function", target=aten.reshape.default):
        node.target = aten.view_copy.default
    return editor.finish_program()
