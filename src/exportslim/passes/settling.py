"""Give values their strides and their own memory back, once the passes are done.

Passes treat a tensor as a value, and leave fake strides out of date. Settling runs stale nodes
again, in order, and adds a copy wherever someone can tell the difference:

- a result would newly share memory with an input, a constant or another result;
- a result, a carry or a pinned node's operand would lie otherwise than it did;
- a ``view`` would be illegal.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.graph_signature import OutputKind
from torch.fx import GraphModule, Node

from exportslim.analysis import effects
from exportslim.analysis.aliases import owners
from exportslim.analysis.pins import pin_of, unpin
from exportslim.graph import sizes, strides
from exportslim.graph.control_flow import Flow, Role, flow_of
from exportslim.graph.dialect import Dialect
from exportslim.graph.editor import Editor
from exportslim.graph.families import is_reshape
from exportslim.graph.nodes import (
    Use,
    is_getitem,
    is_tensor,
    name_of,
    operands_of,
    operator_of,
    output_node,
    rank_of,
    results_of,
    returned,
    shape_of,
    source_of,
    value_of,
)
from exportslim.passes.context import Context

aten = torch.ops.aten

_NEEDS_STRIDES = ("view", "_unsafe_view", "view_as")
_OWN_MEMORY = "it keeps a result from sharing memory"
_SAME_STRIDES = "it keeps a tensor lying in memory as its reader expects"


@dataclass(frozen=True)
class Promise:
    """What a caller could see of one result before any pass ran."""

    value: torch.Tensor | None
    shares: frozenset[Hashable]  # with inputs by name, and with earlier results by number


def promises_of(editor: Editor) -> list[Promise]:
    results, shared, written = returned(editor.module.graph), _Sharing(editor), _written_inputs(editor)
    return [
        Promise(value_of(x) if is_tensor(x) else None, shared.add(i, x) | _returned_as(i, results, written))
        for i, x in enumerate(results)
    ]


def _written_inputs(editor: Editor) -> dict[Any, str]:
    """By the number of the result that is its new value."""
    return {i: name for i, spec in enumerate(editor.output_specs) if (name := editor.written_input(spec))}


def _returned_as(index: int, results: Sequence[object], written: dict[Any, str]) -> set[Hashable]:
    """An input's new value reaches the caller as that input, though a view of that value does not."""
    return {name for i, name in written.items() if results[i] is results[index] and index not in written}


def promises_across_retracing(old: list[Promise], before: Editor, after: Editor) -> list[Promise]:
    """Retracing drops the copy into a buffer, and with it what kept others from aliasing the buffer."""
    places = [
        [i for i, spec in enumerate(editor.output_specs) if spec.kind is OutputKind.USER_OUTPUT]
        for editor in (before, after)
    ]
    moved: dict[Any, int] = dict(zip(*places, strict=True))
    kept = [Promise(None, frozenset()) for _ in after.output_specs]
    for i, j in moved.items():
        kept[j] = Promise(old[i].value, frozenset(moved.get(x, x) for x in old[i].shares))
    return kept


class _Sharing:
    """What each result of one graph shares memory with, as they are met in order."""

    def __init__(self, editor: Editor):
        self.editor = editor
        self.holders: dict[Node, set[Hashable]] = {}

    def of(self, x: object) -> frozenset[Hashable]:
        if not isinstance(x, Node) or not is_tensor(x) or sizes.is_empty(shape_of(x)):
            return frozenset()
        found = owners(self.editor, x)
        inputs = {owner.name for owner in found if owner.op in ("placeholder", "get_attr")}
        return frozenset(inputs.union(*(self.holders.get(owner, ()) for owner in found)))

    def add(self, label: Hashable, x: object) -> frozenset[Hashable]:
        shares = self.of(x)
        for owner in owners(self.editor, x) if isinstance(x, Node) and is_tensor(x) else ():
            self.holders.setdefault(owner, set()).add(label)
        return shares


class Settling:
    def __init__(self, context: Context, promises: Sequence[Promise]):
        self.context, self.editor, self.promises = context, context.editor, promises
        # A body should not return what it was given, but one that did may go on doing so.
        self.tolerated: set[Node] = set()
        for body in list(self.editor.modules())[1:]:
            shared = _Sharing(self.editor)
            self.tolerated.update(x for i, x in enumerate(returned(body.graph)) if shared.add(i, x))

    def run(self) -> None:
        self._settle(self.editor.module)
        self._keep_promises()
        for node in self.editor.nodes():
            # Such a pin may have outlived its cause, which only a fresh analysis can tell.
            if (pinned := pin_of(node)) and (pinned.replaceable or flow_of(node)):
                self.context.left_work = True
            unpin(node)

    def _settle(self, module: GraphModule) -> None:
        for node in module.graph.nodes:
            self.editor.focus = node
            if flow := flow_of(node):
                self._settle_flow(flow)
            elif pinned := pin_of(node):
                for use, _ in list(operands_of(node)):
                    self._restore_operand(use, pinned.operands.get(use.slot))
                if node in self.editor.stale and (is_getitem(node) or self._can_run_again(node)):
                    self._run_again(node)
            elif is_reshape(node) and self.editor.dialect is not Dialect.EDGE:
                self._settle_reshape(node)
            elif node in self.editor.stale and (operator_of(node) or is_getitem(node)):
                self._run_again(node)

    def _can_run_again(self, node: Node) -> bool:
        is_sized = self.editor.symbols(node.graph).explain(node)
        return is_sized and bool(operator_of(node)) and effects.is_pure(node) and not is_reshape(node)

    def _run_again(self, node: Node) -> None:
        if isinstance(value_of(node), torch.Tensor | list | tuple):
            self.editor.set_value(node, self.editor.evaluate(node.target, node.args, node.kwargs))

    def _settle_reshape(self, node: Node) -> None:
        borrowed = self.editor.dialect is Dialect.CORE and name_of(node) == "reshape"
        if node not in self.editor.stale and not borrowed:
            return
        if borrowed or name_of(node) in _NEEDS_STRIDES:
            size: Any = shape_of(node) if name_of(node) == "view_as" else node.args[1]
            builder, x = self.context.builder(node), source_of(node)
            node.target, node.args = aten.reshape.default, (x, [builder.size(item) for item in size])
            if self.editor.dialect is Dialect.CORE:
                if not owners(self.editor, node) & owners(self.editor, x):
                    self._copy(Use(node, (0, None)), None, "a view needs it")
                node.target = aten.view.default
        self._run_again(node)

    def _restore_operand(self, use: Use, was: torch.Tensor | None) -> None:
        now = value_of(use.value)
        if was is None or now is was or use.value in effects.written_by(use.user):
            return
        exact = use.value in effects.may_alias(use.user) and sizes.same(was.storage_offset(), 0)
        if not strides.lies_like(now, was) or (exact and not sizes.same(now.storage_offset(), 0)):
            self._copy(use, was, _SAME_STRIDES)

    def _settle_flow(self, flow: Flow) -> None:
        operands, shared = flow.operands, _Sharing(self.editor)
        for index, operand in sorted(enumerate(operands), key=lambda pair: pair[1].role is Role.CARRY):
            if not is_tensor(x := operand.use.value):
                continue
            inside = value_of(operand.inside[0])
            if operand.role is Role.CARRY or any(map(pin_of, operand.inside)):
                if operand.role is Role.CARRY and any(isinstance(label, int) for label in shared.of(x)):
                    self._copy(operand.use, inside, _OWN_MEMORY)
                elif operand.role is not Role.SLICED and not strides.lies_like(value_of(x), inside):
                    self._copy(operand.use, inside, _SAME_STRIDES)
            elif flow.call in self.editor.stale and not sizes.is_empty(shape_of(x)):
                value = value_of(x)
                if operand.role is Role.SLICED:
                    value = self.editor.evaluate(aten.select.int, (x, 0, 0), {})
                for placeholder in operand.inside:
                    self.editor.set_value(placeholder, value)
            shared.add(index, operand.use.value)
        for body in flow.bodies:
            self._settle(body)
            self._settle_body_results(flow, body)
        for index, result in results_of(flow.call).items():
            self.editor.set_value(result, value_of(flow.call)[index])

    def _settle_body_results(self, flow: Flow, body: GraphModule) -> None:
        shared, output = _Sharing(self.editor), output_node(body.graph)
        for use, x in list(operands_of(output)):
            index = use.slot[1] or 0
            expected = None
            if body in flow.producers and index < flow.carries:
                expected = value_of(flow.operands[index].inside[0])
            elif not flow.convention.is_loop:
                expected = value_of(flow.call)[index]
            is_empty_view = sizes.is_empty(shape_of(x)) and effects.may_alias(x)
            if x not in self.tolerated and (shared.of(x) or is_empty_view or x.op != "call_function"):
                self._copy(use, expected, _OWN_MEMORY)
            elif expected is not None and not strides.lies_like(value_of(x), expected):
                self._copy(use, expected, _SAME_STRIDES)
            shared.add(index, use.value)

    def _keep_promises(self) -> None:
        shared, written, graph = _Sharing(self.editor), _written_inputs(self.editor), self.editor.module.graph
        for use, x in list(operands_of(output_node(graph))):
            index = use.slot[1] or 0
            promise, shares = (
                self.promises[index],
                shared.of(x) | _returned_as(index, returned(graph), written),
            )
            news = {written.get(s) or s for s in shares - promise.shares} - promise.shares
            if written.get(index):  # it is copied into place, so it need only survive the other such copies
                news &= set(written.values()) - ({x.name} & {written[index]})
                news = {name for name in news if name in shares}
            was = promise.value
            if news:
                self._copy(use, was if was is not None and _has_format(was) else None, _OWN_MEMORY)
            elif was is not None and not written.get(index) and not _same_format(value_of(x), was):
                self._copy(use, was if _has_format(was) else None, "it keeps a result's memory format")
            shared.add(index, use.value)

    def _copy(self, use: Use, like: torch.Tensor | None, reason: str) -> None:
        """Put a copy on an edge: one that lies like ``like``, or else a contiguous one."""
        x = use.value
        origin = x if x.op == "call_function" else self.editor.stands_for.get(x)
        builder = self.context.builder(use.user, origin)
        self.context.left_work |= bool(pin_of(x))  # it may be a copy that this one makes needless
        order = list(range(rank_of(x)))
        if like is not None:
            wanted = iter(strides.memory_order(like))
            order = [dim if sizes.is_one(size) else next(wanted) for dim, size in enumerate(like.shape)]
        if order == sorted(order):
            copy = builder.clone(x)
        elif like is not None and strides.lies_like(value_of(x), like) and strides.is_dense(value_of(x)):
            copy = builder.clone(x, keep_format=True)
        elif self.editor.dialect is Dialect.EDGE:
            copy = builder.clone(x)  # it has no views to lie otherwise with
        else:
            self.context.left_work = True  # its permutes may join a chain
            copy = builder.clone(builder.call(aten.permute.default, x, order))
            copy = builder.call(aten.permute.default, copy, [order.index(d) for d in range(len(order))])
        self.editor.rewire(use, copy)
        self.context.journal.skipped(copy, reason)
        if notes := self.context.removed_copies.get(x):
            self.context.journal.retract(notes.pop())


def _has_format(tensor: torch.Tensor) -> bool:
    return strides.is_contiguous(tensor) or strides.is_channels_last(tensor)


def _same_format(now: torch.Tensor, was: torch.Tensor) -> bool:
    """A result that had no format of note may have any but channels-last."""
    return strides.lies_like(now, was) if _has_format(was) else not strides.is_channels_last(now)
