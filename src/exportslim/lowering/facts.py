"""Reading what the report wants to know off a lowered program."""

from collections.abc import Iterator
from dataclasses import replace

from executorch.exir import EdgeProgramManager
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.schema import Program
from torch.fx import GraphModule, Node

from exportslim.analysis.work import Kind, work_of
from exportslim.graph.control_flow import bodies_of
from exportslim.graph.journal import label_of, module_of, source_line_of
from exportslim.graph.nodes import bytes_of, operator_of
from exportslim.lowering.flow.while_loops import exit_unless
from exportslim.report.lowering_facts import LoweringFacts, Undelegated


def placement_of(edge: EdgeProgramManager) -> LoweringFacts:
    """Where each operator runs. Read it before emitting, which rewrites the graphs in place."""
    nodes = [
        (method, node)
        for method in sorted(edge.methods)
        for node in _at_any_depth(edge.exported_program(method).graph_module)
    ]
    undelegated = tuple(
        Undelegated(method, label_of(node), module_of(node), source_line_of(node), bytes_of(node))
        for method, node in nodes
        if (work := work_of(node)) and work.kind is not Kind.VIEW and operator_of(node) is not exit_unless
    )
    partitions = sum(node.target is executorch_call_delegate for _, node in nodes)
    return LoweringFacts(partitions, undelegated, planned_bytes=0, file_bytes=0)


def completed(placement: LoweringFacts, program: Program, buffer: bytes) -> LoweringFacts:
    return replace(placement, planned_bytes=planned_bytes(program), file_bytes=len(buffer))


def planned_bytes(program: Program) -> int:
    return max(sum(plan.non_const_buffer_sizes) for plan in program.execution_plan)


def _at_any_depth(module: GraphModule) -> Iterator[Node]:
    for node in module.graph.nodes:
        yield node
        for body in bodies_of(node):
            yield from _at_any_depth(body)
