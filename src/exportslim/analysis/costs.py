"""What nodes cost on a target, and which of them cost nothing because they fold."""

import math
from collections.abc import Callable, Sequence

import torch
from torch.fx import Graph, Node

from exportslim.analysis.barriers import barrier_of
from exportslim.analysis.limits import too_much_to_fold
from exportslim.graph import sizes
from exportslim.graph.control_flow import Flow, Role, flows_in
from exportslim.graph.dialect import Dialect
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import (
    is_getitem,
    name_of,
    shape_of,
    source_of,
    tensors_of,
    value_of,
)
from exportslim.graph.sizes import Shape
from exportslim.graph.spans import Grid, Region, cutting_order
from exportslim.ops import effects
from exportslim.ops.families import SLICES, value_operands
from exportslim.ops.half import widens_for_a_layer
from exportslim.ops.qdq import is_dequantize, is_fused_conversion
from exportslim.ops.work import Kind, Work, movement, work_of

_GUESSED_TRIPS = 8
_BRANCH_SHARE = 0.51  # a little over half, so that work in both branches costs more than once outside


class Costs:
    def __init__(self, editor: Editor, cost: Callable[[Work], float]):
        self.editor, self._cost = editor, cost
        self._static: dict[Node, bool] = {}
        self._external: dict[Node, bool] = {}

    # ---- what folds

    def is_static(self, node: Node) -> bool:
        """Whether the node is a constant, or can be computed from constants now."""
        waiting = [node]
        while waiting:
            top = waiting[-1]
            if top in self._static:
                waiting.pop()
            elif not top.op.startswith("call"):
                self._static[top] = self.editor.constant(top) is not None
            elif unknown := [source for source in value_operands(top) if source not in self._static]:
                waiting += unknown
            else:
                self._static[top] = all(map(self._static.get, value_operands(top))) and self._can_fold(top)
        return self._static[node]

    def is_weight(self, node: Node) -> bool:
        """Whether the node is static, or the dequantized or widened form of something static."""
        return all(map(self.is_static, node.all_input_nodes if _expands_a_weight(node) else [node]))

    def is_external(self, node: Node) -> bool:
        """Whether the node is an external weight, or is computed from those and constants alone."""
        if not self.editor.has_external_weights:
            return False
        waiting = [node]
        while waiting:
            top = waiting[-1]
            if top in self._external:
                waiting.pop()
                continue
            varying = [source for source in value_operands(top) if not self.is_static(source)]
            if unknown := [source for source in varying if source not in self._external]:
                waiting += unknown
            elif varying:
                self._external[top] = all(self._external[source] for source in varying)
            else:
                self._external[top] = self.editor.is_external(top)
        return self._external[node]

    def forget(self) -> None:
        self._external.clear()
        self._static.clear()

    def _can_fold(self, node: Node) -> bool:
        if self.editor.signature is None or barrier_of(node) or not (tensors := tensors_of(node)):
            return False
        if is_getitem(node):
            return True
        if not effects.has_eager_kernel(node) or effects.is_uninitialized(node):
            return False
        if not all(
            sizes.is_static(*t.shape) and t.device.type == "cpu" and t.layout is torch.strided
            for t in tensors
        ):
            return False
        may_never_run = self.editor.caller(node.graph) is not None
        safe = effects.is_pure(node) and not (may_never_run and effects.can_fail(node))
        return safe and not _expands_a_weight(node) and not too_much_to_fold(node)

    # ---- costs, for one run of the graph that the node is in

    def of_work(self, work: Work) -> float:
        if (cost := self._cost(work)) is None or cost < 0:
            raise ValueError(f"the target's cost function gave {cost} for {work.operator}; return 0 or more")
        return cost

    def of(self, node: Node) -> float:
        is_packed = widens_for_a_layer(node) and self.is_weight(node)
        is_free = is_packed or is_fused_conversion(node) or self._materializes_a_slice(node)
        work = None if is_free else work_of(node)
        return self.of_work(work) if work else 0

    def _materializes_a_slice(self, node: Node) -> bool:
        """Whether the node is the clone of a slice that nothing else reads.

        Before the edge dialect a slice is a view. It is charged as a copy, so its clone is not.
        """
        if name_of(node) != "clone" or self.editor.dialect is Dialect.EDGE:
            return False
        return name_of(source_of(node)) in SLICES and len(source_of(node).users) == 1

    def after_folding(self, node: Node) -> float:
        return 0 if self.is_static(node) else self.of(node)

    def of_permute(self, dtype: torch.dtype, shape: Shape, order: Sequence[int]) -> float:
        """Return the cost of permuting an operand of this shape."""
        moved = [dim for dim in order if not sizes.is_one(shape[dim])]
        if moved == sorted(moved):
            return 0
        return self.of_work(movement(Kind.PERMUTE, dtype, [shape[dim] for dim in order], order))

    def of_crop(self, dtype: torch.dtype, shape: Shape, box: Region) -> float:
        shape, total = list(shape), 0.0
        for dim in cutting_order(box, shape):
            part = box[dim]
            if isinstance(part, Grid):
                total += self.of_crop(dtype, *part.unmerged(shape, dim))
                shape[dim] = part.count
                continue
            if not sizes.is_static(part.step) and not part.is_column_of(shape[dim]):
                return math.inf  # the builder cannot emit it
            shape[dim] = part.count
            is_strided = sizes.is_static(part.step) and part.step > 1
            total += self.of_work(movement(Kind.STRIDED_SLICE if is_strided else Kind.SLICE, dtype, shape))
        return total

    # ---- for one run of the program

    def frequency(self, graph: Graph) -> float:
        flow = self.editor.caller(graph)
        if flow is None:
            return 1
        return self.frequency(flow.call.graph) * self._runs_of_a_body(flow)

    def _runs_of_a_body(self, flow: Flow) -> float:
        if not flow.convention.is_loop:  # a branch that a constant chooses costs as much as it will inlined
            predicate = flow.call.args[0]
            return _BRANCH_SHARE if isinstance(predicate, Node) and not self.is_static(predicate) else 1
        sliced = flow.values(Role.SLICED)
        is_counted = sliced and value_of(sliced[0]).dim()
        return max(sizes.hint(shape_of(sliced[0])[0]), 1) if is_counted else _GUESSED_TRIPS

    def total(self) -> float:
        return sum(
            self.frequency(module.graph)
            * (sum(map(self.of, module.graph.nodes)) + sum(map(self._of_rows, flows_in(module))))
            for module in self.editor.modules()
        )

    def _of_rows(self, flow: Flow) -> float:
        """Return the cost of slicing a loop's inputs and stacking its results, as if it were unrolled."""
        if not flow.values(Role.SLICED):
            return 0
        sliced = [(Kind.SLICE, value_of(x)) for x in flow.values(Role.SLICED)]
        stacked = [(Kind.COPY, value) for value in tensors_of(flow.call)[flow.carries :]]
        return sum(self.of_work(movement(kind, value.dtype, value.shape)) for kind, value in sliced + stacked)


def _expands_a_weight(node: Node) -> bool:
    """Return whether the call gives a layer floats that the file should keep in fewer bits."""
    return is_dequantize(node) or widens_for_a_layer(node)
