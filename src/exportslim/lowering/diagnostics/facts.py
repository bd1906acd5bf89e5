"""Reading plain facts off the programs that go to the emitter."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.backends.delegate import refusal_of
from exportslim.graph.control_flow import nodes_at_any_depth
from exportslim.graph.journal import label_of, module_of, source_line_of
from exportslim.graph.nodes import attribute_of, bytes_of, operator_of, source_of
from exportslim.lowering.executorch.operators import executorch_call_delegate
from exportslim.lowering.executorch.patches.routed_calls import backend_of
from exportslim.lowering.executorch.patches.while_loops import exit_unless
from exportslim.ops.work import Kind, work_of
from exportslim.report.lowering_facts import Undelegated


def delegates_of(programs: Mapping[str, ExportedProgram]) -> list[Any]:
    calls = [node for _, node in _nodes(programs) if node.target is executorch_call_delegate]
    return [attribute_of(source_of(call)) for call in calls]


def backends_of(delegates: list[Any]) -> tuple[str, ...]:
    return tuple(sorted(set(map(backend_of, delegates))))


def undelegated_in(programs: Mapping[str, ExportedProgram]) -> tuple[Undelegated, ...]:
    return tuple(
        Undelegated(
            method, label_of(node), module_of(node), source_line_of(node), bytes_of(node), refusal_of(node)
        )
        for method, node in _nodes(programs)
        if (work := work_of(node)) and work.kind is not Kind.VIEW and operator_of(node) is not exit_unless
    )


def delegate_bytes(delegates: list[Any]) -> int | None:
    """Return the most memory that any one delegate needs for its own tensors, where the backend tells."""
    return max(
        (peak for each in delegates if (peak := (each.meta or {}).get("peak_bytes")) is not None),
        default=None,
    )


def _nodes(programs: Mapping[str, ExportedProgram]) -> Iterator[tuple[str, Node]]:
    for method in sorted(programs):
        for node in nodes_at_any_depth(programs[method].graph_module):
            yield method, node
