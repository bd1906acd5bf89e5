"""Reading what the report wants to know off a lowered program."""

from collections.abc import Iterator

from executorch.exir import EdgeProgramManager
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.schema import Program
from torch.fx import GraphModule, Node

from exportslim.analysis.work import Kind, work_of
from exportslim.graph.control_flow import bodies_of
from exportslim.graph.journal import label_of, module_of, source_line_of
from exportslim.graph.nodes import bytes_of
from exportslim.report.lowering_facts import Undelegated


def count_partitions(edge: EdgeProgramManager) -> int:
    return sum(node.target is executorch_call_delegate for _, node in _nodes(edge))


def find_undelegated(edge: EdgeProgramManager) -> tuple[Undelegated, ...]:
    return tuple(
        Undelegated(method, label_of(node), module_of(node), source_line_of(node), bytes_of(node))
        for method, node in _nodes(edge)
        if (work := work_of(node)) and work.kind is not Kind.VIEW
    )


def planned_bytes(program: Program) -> int:
    return max(sum(plan.non_const_buffer_sizes) for plan in program.execution_plan)


def _nodes(edge: EdgeProgramManager) -> Iterator[tuple[str, Node]]:
    for method in sorted(edge.methods):
        yield from ((method, node) for node in _at_any_depth(edge.exported_program(method).graph_module))


def _at_any_depth(module: GraphModule) -> Iterator[Node]:
    for node in module.graph.nodes:
        yield node
        for body in bodies_of(node):
            yield from _at_any_depth(body)
