"""Give values their strides and their own memory back, once the passes are done.

Passes treat a tensor as a value, and leave fake strides out of date. Repair runs stale nodes
again, in order, and adds a copy wherever someone can tell the difference:

- a result would newly share memory with an input, a constant or another result;
- a result, a carry or a barrier's operand would have another dim order than it had;
- a ``view`` would be illegal, or torch could not retrace a branch or a loop.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from exportslim.analysis.aliases import owners
from exportslim.analysis.barriers import barrier_of, clear_barrier
from exportslim.driver.context import Context
from exportslim.driver.repair.boundaries import Boundaries
from exportslim.driver.repair.copies import SAME_STRIDES, copy
from exportslim.driver.repair.results import Promise, keep_promises
from exportslim.graph import sizes, strides
from exportslim.graph.control_flow import Flow, flow_of
from exportslim.graph.dialect import Dialect
from exportslim.graph.nodes import (
    Use,
    is_getitem,
    name_of,
    operands_of,
    operator_of,
    results_of,
    shape_of,
    source_of,
    value_of,
)
from exportslim.ops import effects
from exportslim.ops.families import STRICT_VIEWS, is_reshape

aten = torch.ops.aten


class Repair:
    def __init__(self, context: Context, promises: Sequence[Promise]):
        self.context, self.editor, self.promises = context, context.editor, promises
        self.boundaries = Boundaries(context)

    def run(self) -> None:
        self._repair(self.editor.module)
        keep_promises(self.context, self.promises)
        for node in self.editor.nodes():
            # Such a barrier may have outlived its cause, which only a fresh analysis can tell.
            if (barrier := barrier_of(node)) and (
                barrier.replaceable or flow_of(node) or effects.written_by(node)
            ):
                self.context.left_work = True
            clear_barrier(node)

    def _repair(self, module: GraphModule) -> None:
        for node in module.graph.nodes:
            self.editor.focus = node
            if flow := flow_of(node):
                self._repair_flow(flow)
            elif barrier := barrier_of(node):
                for use, _ in list(operands_of(node)):
                    self._restore_operand(use, barrier.operands.get(use.slot))
                if node in self.editor.stale and (is_getitem(node) or self._can_run_again(node)):
                    self.editor.refresh(node)
            elif is_reshape(node) and self.editor.dialect is not Dialect.EDGE:
                self._repair_reshape(node)
            elif node in self.editor.stale:
                self.editor.refresh(node)

    def _can_run_again(self, node: Node) -> bool:
        is_sized = self.editor.symbols(node.graph).explain(node)
        return is_sized and bool(operator_of(node)) and effects.is_pure(node) and not is_reshape(node)

    def _repair_reshape(self, node: Node) -> None:
        borrowed = self.editor.dialect is Dialect.CORE and name_of(node) == "reshape"
        if node not in self.editor.stale and not borrowed:
            return
        if borrowed or name_of(node) in STRICT_VIEWS:
            size: Any = shape_of(node) if name_of(node) == "view_as" else node.args[1]
            builder, x = self.context.builder(node), source_of(node)
            node.target, node.args = aten.reshape.default, (x, [builder.size(item) for item in size])
            if self.editor.dialect is Dialect.CORE:
                if not owners(self.editor, node) & owners(self.editor, x):
                    copy(self.context, Use(node, (0, None)), None, "a view needs it")
                node.target = aten.view.default
        self.editor.refresh(node)

    def _restore_operand(self, use: Use, was: torch.Tensor | None) -> None:
        now = value_of(use.value)
        if was is None or now is was or use.value in effects.written_by(use.user):
            return
        exact = use.value in effects.may_alias(use.user) and sizes.same(was.storage_offset(), 0)
        if not strides.is_ordered_like(now, was) or (exact and not sizes.same(now.storage_offset(), 0)):
            copy(self.context, use, was, SAME_STRIDES)

    def _repair_flow(self, flow: Flow) -> None:
        self.boundaries.repair_operands(flow)
        for body in flow.bodies:
            self._repair(body)
            self.boundaries.repair_results(flow, body)
        for index, result in results_of(flow.call).items():
            self.editor.set_value(result, value_of(flow.call)[index])
