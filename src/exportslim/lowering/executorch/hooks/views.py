"""Reading part of a written buffer where it lies, by way of the memory plan.

    narrow_copy(cache, 0, 2048, length)    ->    empty([length, 64]), placed at row 2048 of the cache

The runtime has no view of part of a tensor. But ``empty`` only sets its result's sizes, and the plan says
where that result is.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from executorch.exir import ExecutorchBackendConfig, memory
from executorch.exir.passes import MemoryPlanningPass
from torch.export import ExportGraphSignature
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from exportslim.graph import sizes
from exportslim.graph.nodes import arguments, operator_of, placeholders, shape_of, source_of, value_of
from exportslim.ops import effects

aten = torch.ops.aten

KERNEL = "aten::empty.out"


@dataclass(frozen=True)
class _View:
    spec: Any
    shape: list[int]  # at its largest
    buffer: Any
    offset: int  # in bytes


def slices_as_views(config: ExecutorchBackendConfig) -> ExecutorchBackendConfig:
    """Plan slices of state as views. They stay copies under a planner of another class, and where the
    application owns the state.
    """

    def wrapped(planner: Any) -> Any:
        places_state = type(planner) is MemoryPlanningPass and planner.alloc_mutable_buffers
        return _ViewPlanner(planner) if places_state else planner

    given = config.memory_planning_pass
    if isinstance(given, dict):
        return replace(config, memory_planning_pass={name: wrapped(each) for name, each in given.items()})
    return replace(config, memory_planning_pass=wrapped(given))


class _ViewPlanner:
    """Has the interface by which ExecuTorch calls a memory planning pass."""

    def __init__(self, planner: MemoryPlanningPass):
        self._planner = planner
        self._views: list[_View] = []
        self.enable_non_cpu_memory_planning = False  # ExecuTorch sets it

    def run(self, module: GraphModule, signature: ExportGraphSignature) -> PassResult:
        names, written = signature.inputs_to_buffers, set(signature.buffers_to_mutate.values())
        self._views += _make_views(
            module, {x for x in placeholders(module.graph) if names.get(x.name) in written}
        )
        self._planner.enable_non_cpu_memory_planning = self.enable_non_cpu_memory_planning
        return self._planner.run(module, signature)

    def run_multimethod(self) -> None:
        """Shared buffers have their places only now."""
        self._planner.run_multimethod()
        for view in self._views:
            view.spec.shape, view.spec.mem_id = view.shape, view.buffer.mem_id
            view.spec.mem_offset = view.buffer.mem_offset + view.offset


def _make_views(module: GraphModule, state: set[Node]) -> list[_View]:
    owners = {node: node for node in state}
    writes: dict[Node, list[Node]] = {node: [] for node in state}
    for node in module.graph.nodes:
        written = effects.written_by(node) if operator_of(node) else []
        for x in filter(owners.__contains__, written):
            writes[owners[x]].append(node)
        is_alias = node.target is memory.view or any(x is node.args[0] for x in written if node.args)
        if is_alias and source_of(node) in owners:
            owners[node] = owners[source_of(node)]
    views = []
    for node in module.graph.find_nodes(op="call_function", target=aten.narrow_copy.out):
        buffer, offset = owners.get(source_of(node)), _offset_of(node)
        if buffer is not None and offset is not None and _is_only_read_between(node, writes[buffer]):
            views.append(_as_view(node, buffer, offset))
    module.recompile()
    return views


def _offset_of(narrow: Node) -> int | None:
    """Return the bytes before a slice that is one block of memory, at a fixed place."""
    x, dim, start = list(arguments(narrow).values())[:3]
    shape, tensor = shape_of(x), value_of(x)
    if not (isinstance(start, int) and start >= 0 and sizes.is_static(*shape) and tensor.is_contiguous()):
        return None
    dim %= len(shape)
    return start * math.prod(shape[dim + 1 :]) * tensor.itemsize if math.prod(shape[:dim]) == 1 else None


def _is_only_read_between(node: Node, writes: list[Node]) -> bool:
    """Whether the buffer stays as it is until the node's last use, and no use writes or returns the node."""
    for user in node.users:
        if user.op == "output" or any(node < write <= user for write in writes):
            return False
        if operator_of(user) and node in effects.written_by(user):
            return False
        if user.target is memory.view and not _is_only_read_between(user, writes):
            return False
    return True


def _as_view(narrow: Node, buffer: Node, offset: int) -> _View:
    _, dim, _, length, _ = arguments(narrow).values()
    shape: list[Any] = shape_of(narrow)
    shape[dim] = length
    narrow.target, narrow.args = aten.empty.out, (shape,)
    spec = narrow.meta["spec"]
    view = _View(spec, spec.shape, buffer.meta["spec"], offset)
    spec.shape = [1] * len(shape)  # so that the plan leaves next to no room for it
    return view
