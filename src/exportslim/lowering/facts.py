"""Reading plain facts off a program, before or after it is lowered."""

from collections.abc import Iterator
from typing import Any

from executorch.exir import EdgeProgramManager
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.schema import Program
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from exportslim.analysis.work import Kind, work_of
from exportslim.graph.control_flow import bodies_of
from exportslim.graph.journal import label_of, module_of, source_line_of
from exportslim.graph.nodes import attribute_of, bytes_of, operator_of, source_of
from exportslim.graph.quantization import is_conversion
from exportslim.lowering.flow.while_loops import exit_unless
from exportslim.report.lowering_facts import Undelegated


def delegates_of(edge: EdgeProgramManager) -> list[Any]:
    calls = [node for _, node in _nodes(edge) if node.target is executorch_call_delegate]
    return [attribute_of(source_of(call)) for call in calls]


def undelegated_in(edge: EdgeProgramManager) -> tuple[Undelegated, ...]:
    return tuple(
        Undelegated(method, label_of(node), module_of(node), source_line_of(node), bytes_of(node))
        for method, node in _nodes(edge)
        if (work := work_of(node)) and work.kind is not Kind.VIEW and operator_of(node) is not exit_unless
    )


def planned_bytes(program: Program) -> int:
    return max(sum(plan.non_const_buffer_sizes) for plan in program.execution_plan)


def is_quantized(program: ExportedProgram) -> bool:
    return any(map(is_conversion, nodes_at_any_depth(program.graph_module)))


def nodes_at_any_depth(module: GraphModule) -> Iterator[Node]:
    for node in module.graph.nodes:
        yield node
        for body in bodies_of(node):
            yield from nodes_at_any_depth(body)


def _nodes(edge: EdgeProgramManager) -> Iterator[tuple[str, Node]]:
    for method in sorted(edge.methods):
        for node in nodes_at_any_depth(edge.exported_program(method).graph_module):
            yield method, node
