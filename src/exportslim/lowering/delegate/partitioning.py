"""What stands between a backend's partitioner and the program."""

from collections.abc import Sequence
from typing import Any

from executorch.exir import to_edge
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from exportslim.analysis.provenance import propagate_input_spec
from exportslim.backends.target import Monitor, Target
from exportslim.graph import sizes
from exportslim.graph.control_flow import flows_in
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import name_of, operator_of, source_of, value_of
from exportslim.lowering import private

_TAG = "delegation_tag"


class GuardedPartitioner(Partitioner):
    """A partitioner that sees fresh input specs, and is never left to return a plain copy.

    A backend may drop such a copy, and then fails on ``y, y.clone()``, whose two results have become one.
    """

    def __init__(self, inner: Partitioner, owner: Target, monitor: Monitor | None):
        super().__init__()
        self._inner, self._owner, self._monitor = inner, owner, monitor

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        result = _partition(self._inner, exported_program)
        for node in reversed(result.tagged_exported_program.graph.nodes):
            tag = node.meta.get(_TAG)
            if tag and _is_plain_copy(node) and all(user.meta.get(_TAG) != tag for user in node.users):
                del node.meta[_TAG]
        for step in self._owner.after_partitioning:
            step(result)
        if self._monitor is None:
            return result
        partitions = {tag: self._monitor.watched(spec) for tag, spec in result.partition_tags.items()}
        return PartitionResult(result.tagged_exported_program, partitions)

    def ops_to_not_decompose(self, ep: ExportedProgram) -> Any:
        return self._inner.ops_to_not_decompose(ep)

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        return self._inner.transform_for_pre_decomposition(exported_program)


def read_past_copies(graph: Graph) -> None:
    """Send operators to the source of a copy that leaves the graph, so that it can leave a partition."""
    for node in filter(_is_plain_copy, graph.nodes):
        readers = [user for user in node.users if operator_of(user)]
        if len(readers) < len(node.users):
            for reader in readers:
                reader.replace_input_with(node, source_of(node))


def takes_control_flow(partitioners: Sequence[Partitioner], program: ExportedProgram) -> bool:
    """Whether a backend wants all the program's branches and loops whole, and not body by body."""
    if not partitioners or not flows_in(program.graph_module):
        return False
    config = private.unchecked_compile_config()
    edge = to_edge(Editor(program).finish_program(), compile_config=config).exported_program()
    for partitioner in partitioners:
        tagged = _partition(partitioner, Editor(edge).finish_program()).tagged_exported_program
        if all(_TAG in flow.call.meta for flow in flows_in(tagged.graph_module)):
            return True
    return False


def _partition(partitioner: Partitioner, program: ExportedProgram) -> PartitionResult:
    propagate_input_spec(program)
    return partitioner(program)


def _is_plain_copy(node: Node) -> bool:
    return name_of(node) == "clone" and sizes.same_shape(
        value_of(node).stride(), value_of(source_of(node)).stride()
    )
