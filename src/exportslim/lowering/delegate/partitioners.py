"""What stands between a backend's partitioner and the program."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from executorch.exir import EdgeCompileConfig, EdgeProgramManager, to_edge
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from exportslim.analysis.provenance import propagate_input_spec
from exportslim.backends.tags import TAG, is_written_in_place
from exportslim.backends.target import Monitor, Target
from exportslim.errors import InputError
from exportslim.graph import sizes, strides
from exportslim.graph.control_flow import flows_in
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import name_of, operator_of, placeholders, source_of, value_of
from exportslim.lowering.executorch import private


class WatchedPartitioner(Partitioner):
    """A partitioner whose backend's compiler a monitor follows, and whose backend may keep more operators."""

    def __init__(self, inner: Partitioner, monitor: Monitor | None = None, keeps: Sequence[Any] = ()):
        super().__init__()
        self._inner, self._monitor, self._keeps = inner, monitor, keeps

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        result = self._tagged(exported_program)
        if self._monitor is None:
            return result
        partitions = {tag: self._monitor.watched(spec) for tag, spec in result.partition_tags.items()}
        return PartitionResult(result.tagged_exported_program, partitions)

    def ops_to_not_decompose(self, ep: ExportedProgram) -> Any:
        operators, wants = self._inner.ops_to_not_decompose(ep)
        return [*operators, *self._keeps], wants

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        return self._inner.transform_for_pre_decomposition(exported_program)

    def _tagged(self, program: ExportedProgram) -> PartitionResult:
        return self._inner(program)


class GuardedPartitioner(WatchedPartitioner):
    """A partitioner that sees fresh input specs, and is not left to take what its backend would get wrong.

    Args:
        outside: The buffers that no delegate may own, each with the reason.
    """

    def __init__(
        self, inner: Partitioner, owner: Target, monitor: Monitor | None, outside: Mapping[str, str]
    ):
        super().__init__(inner, monitor)
        self._owner, self._outside = owner, outside

    def _tagged(self, program: ExportedProgram) -> PartitionResult:
        result = _partition(self._inner, program)
        _leave_out_copies(result.tagged_exported_program.graph, bool(self._owner.needs_contiguous))
        _leave_out_buffers(result.tagged_exported_program, self._outside)
        for step in self._owner.after_partitioning:
            step(result)
        return result


class _NoPartitioner(Partitioner):
    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        return PartitionResult(exported_program, {})


def keeping(operators: Sequence[Any], partitioner: Partitioner | None = None) -> Partitioner:
    """Return a partitioner for which these operators reach the edge dialect whole, too."""
    return WatchedPartitioner(partitioner or _NoPartitioner(), keeps=operators)


def _leave_out_copies(graph: Graph, of_formats: bool) -> None:
    """A backend may drop a copy. It then fails on ``y, y.clone()``, and converts no memory format."""
    for node in reversed(graph.nodes):
        if not (tag := node.meta.get(TAG)) or name_of(node) != "clone":
            continue
        is_result = all(user.meta.get(TAG) != tag for user in node.users)
        converts = not all(strides.is_contiguous(value_of(x)) for x in (node, source_of(node)))
        if (is_result and _is_plain_copy(node)) or (of_formats and converts):
            del node.meta[TAG]


def _leave_out_buffers(program: ExportedProgram, outside: Mapping[str, str]) -> None:
    """A delegate is then given the buffer in each call, and returns its new value."""
    for node in placeholders(program.graph):
        if (name := program.graph_signature.inputs_to_buffers.get(node.name)) not in outside:
            continue
        if TAG in node.meta and is_written_in_place(node):
            raise InputError(
                f"The backend would keep the buffer {name!r} to itself, but {outside[name]}. Update it with "
                "PyTorch's own operators, or export one method in which it starts at zero."
            )
        node.meta.pop(TAG, None)


class Monitors(contextlib.ExitStack):
    """Opens each backend's monitor once, and only if one of its partitioners runs."""

    def __init__(self) -> None:
        super().__init__()
        self._open: dict[Any, Monitor] = {}

    def of(self, owner: Target) -> Monitor | None:
        if owner.monitor and owner.monitor not in self._open:
            self._open[owner.monitor] = self.enter_context(owner.monitor())
        return self._open.get(owner.monitor)

    def facts(self, delegates: Sequence[Any]) -> dict[str, Any]:
        return {name: value for each in self._open.values() for name, value in each.facts(delegates).items()}


def partitioned(
    programs: Mapping[str, ExportedProgram],
    partitioners: Mapping[str, Sequence[Partitioner]],
    config: EdgeCompileConfig,
) -> dict[str, ExportedProgram]:
    """Run each program's partitioners in turn. All go together, since a backend may share weights."""

    # Partitioners look for this name on the stack, and otherwise say that ``to_edge`` decomposed too much.
    def to_edge_transform_and_lower(edge: EdgeProgramManager, turn: Sequence[Any]) -> EdgeProgramManager:
        return edge.to_backend({name: each for name, each in zip(partitioners, turn, strict=True) if each})

    edge = EdgeProgramManager(dict(programs), compile_config=config)
    for turn in itertools.zip_longest(*partitioners.values()):
        edge = to_edge_transform_and_lower(edge, turn)
    return {name: edge.exported_program(name) for name in programs}


def is_partitioner(value: object) -> bool:
    return isinstance(value, Partitioner)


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
        if all(TAG in flow.call.meta for flow in flows_in(tagged.graph_module)):
            return True
    return False


def _partition(partitioner: Partitioner, program: ExportedProgram) -> PartitionResult:
    propagate_input_spec(program)
    return partitioner(program)


def _is_plain_copy(node: Node) -> bool:
    return name_of(node) == "clone" and sizes.same_shape(
        value_of(node).stride(), value_of(source_of(node)).stride()
    )
