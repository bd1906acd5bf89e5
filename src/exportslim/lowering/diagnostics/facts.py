"""Reading plain facts off a program, before or after it is lowered."""

from collections.abc import Iterator
from typing import Any

from executorch.exir import EdgeProgramManager
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.schema import Program
from torch.fx import Node

from exportslim.graph.control_flow import nodes_at_any_depth
from exportslim.graph.journal import label_of, module_of, source_line_of
from exportslim.graph.nodes import attribute_of, bytes_of, operator_of, source_of
from exportslim.lowering.flow.while_loops import exit_unless
from exportslim.ops.work import Kind, work_of
from exportslim.report.lowering_facts import Undelegated


def delegates_of(edge: EdgeProgramManager) -> list[Any]:
    calls = [node for _, node in _nodes(edge) if node.target is executorch_call_delegate]
    return [attribute_of(source_of(call)) for call in calls]


def undelegated_in(edge: EdgeProgramManager) -> tuple[Undelegated, ...]:
    return tuple(
        Undelegated(
            method, label_of(node), module_of(node), source_line_of(node), bytes_of(node), _reason_for(node)
        )
        for method, node in _nodes(edge)
        if (work := work_of(node)) and work.kind is not Kind.VIEW and operator_of(node) is not exit_unless
    )


def delegate_bytes(delegates: list[Any]) -> int | None:
    """Return the most memory that any one delegate needs for its own tensors, where the backend tells."""
    return max(
        (peak for each in delegates if (peak := (each.meta or {}).get("peak_bytes")) is not None),
        default=None,
    )


def _reason_for(node: Node) -> str:
    return node.meta.get("custom", {}).get("undelegated_because", "")


def planned_bytes(program: Program) -> int:
    return max(sum(plan.non_const_buffer_sizes) for plan in program.execution_plan)


def _nodes(edge: EdgeProgramManager) -> Iterator[tuple[str, Node]]:
    for method in sorted(edge.methods):
        for node in nodes_at_any_depth(edge.exported_program(method).graph_module):
            yield method, node
