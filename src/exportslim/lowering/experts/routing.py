"""Turning a pick into a call that runs each expert on its picked rows alone, and an idle one not at all."""

import torch
from torch.fx import Node

from exportslim.backends.delegate import Delegate, Fragment
from exportslim.driver.cleanup import erase_unused
from exportslim.graph import sizes
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import is_getitem, operator_of, shape_of, source_of, value_of
from exportslim.lowering.delegate.regions import Region, is_removable
from exportslim.lowering.delegate.routed import Routes, call_routed
from exportslim.lowering.experts.picks import Pick, numbered, pick_at
from exportslim.lowering.experts.rows import OtherRows
from exportslim.lowering.sizes.windows import size_from
from exportslim.ops.qdq import is_dequantize
from exportslim.ops.quantized import per_token
from exportslim.ops.work import Kind, work_of

aten = torch.ops.aten

# What routing costs, in the operations of a matrix product that take as long.
_PER_EXPERT, _PER_ROW, _PER_ELEMENT = 100_000, 10_000, 80
_MOST_ROWS = 2**31 - 1


def route_experts(editor: Editor, delegate: Delegate) -> None:
    """Route each pick of a flat program where that saves time."""
    editor.journal.begin("experts")
    for node in list(editor.module.graph.nodes):
        if node not in editor.erased and (pick := pick_at(editor, node)):
            editor.focus = node
            if obstacle := _Router(editor, delegate, pick).route():
                editor.journal.skipped(node, f"every expert runs on every token: {obstacle}")


class _Router:
    def __init__(self, editor: Editor, delegate: Delegate, pick: Pick):
        self._editor, self._delegate, self._pick = editor, delegate, pick
        self._own = set().union(*map(_computed_only_for, pick.parts))
        self._scratch = Builder(editor, pick.node)  # Its nodes only show the delegate what to compile.
        self._gathered: dict[Node, Node] = {}  # the tensor that each stands for some rows of

    def route(self) -> str | None:
        """Return why the pick stays as it is, if it does."""
        dense = _products_in(self._own)
        if not dense:
            return None
        if not sizes.is_static(shape_of(self._pick.node)[1]):
            return "the width of the experts' results is known only at run time"
        if not _saves_time(self._pick, dense):
            return "the experts are too small or too few for routing to save time"
        experts = self._experts()
        if not isinstance(experts, str):
            self._editor.journal.changed(self._pick.node, "ran each expert on its own tokens alone")
            routes = _routes(Builder(self._editor, self._pick.node), self._pick)
            call_routed(self._editor, self._delegate, self._pick.node, routes, experts, self._gathered)
        made = set(self._scratch.created)
        erase_unused(
            self._editor,
            [self._pick.node, *self._scratch.created],
            lambda node: node in made or is_removable(node),
        )
        return experts if isinstance(experts, str) else None

    def _experts(self) -> list[Region] | str:
        """Return each expert as a region that takes any number of rows, or why the delegate has none."""
        results, inside = self._pick.parts, self._own
        if not sizes.is_one(self._pick.rows):
            count = size_from(self._scratch, self._pick.places, 2, _MOST_ROWS)

            def gathered(x: Node, axis: int) -> Node:
                shape = shape_of(x)
                rows = self._scratch.call(
                    aten.new_empty.default, x, [*shape[:axis], count, *shape[axis + 1 :]]
                )
                self._gathered[rows] = x
                axes.add(axis)
                return rows

            axes = {0}
            rows = OtherRows(self._scratch, count, self._may_rebuild, gathered)
            results = [rows.of(part) for part in results]
            inside = set(self._scratch.created).difference(self._gathered)
            if axes != {0}:
                return "the tokens are not the first axis of an expert's input"
        regions = [self._region(result, inside) for result in results]
        inputs = {self._gathered.get(x, x) for region in regions for x in region.inputs}
        if not all(region.fragments for region in regions) or inputs.intersection(self._scratch.created):
            return "the delegate does not take all of an expert"
        if any(x.op == "placeholder" and not value_of(x).is_contiguous() for x in inputs):
            return "an expert's input has an unusual dim order"
        return regions

    def _may_rebuild(self, x: Node) -> bool:
        """Experts may share the rounding of their input, but a backend must see it next to each of them."""
        is_rounding = is_dequantize(x) or per_token(source_of(x) if is_getitem(x) else x) is not None
        return is_rounding or (x in self._own and self._fragment(x) is not None)

    def _region(self, result: Node, inside: set[Node]) -> Region:
        fragments: dict[Node, Fragment] = {}
        waiting = [result]
        while waiting:
            if (x := waiting.pop()) in inside and x not in fragments and (fragment := self._fragment(x)):
                fragments[x] = fragment
                waiting += fragment.reads
        return Region({x: fragments[x] for x in sorted(fragments)}, [result])

    def _fragment(self, x: Node) -> Fragment | None:
        found = self._delegate.select(x, self._editor)
        return None if isinstance(found, str) else found


def _computed_only_for(part: Node) -> set[Node]:
    found, waiting = set[Node](), [part]
    while waiting:
        x = waiting.pop()
        is_own = x is part or found.issuperset(x.users)
        if x not in found and x.op == "call_function" and is_own:
            found.add(x)
            waiting += x.all_input_nodes
    return found


def _products_in(nodes: set[Node]) -> float:
    works = (work_of(node) for node in nodes if operator_of(node))
    return sum(work.arithmetic for work in works if work and work.kind is Kind.CONTRACTION)


def _saves_time(pick: Pick, dense: float) -> bool:
    experts, rows, count = len(pick.parts), sizes.hint(pick.rows), sizes.hint(pick.count)
    copying = count * (_PER_ROW + _PER_ELEMENT * sizes.hint(shape_of(pick.node)[1]))
    return dense * (1 - count / (experts * rows)) > min(experts, count) * _PER_EXPERT + copying


def _routes(builder: Builder, pick: Pick) -> Routes:
    call, every = builder.call, torch.arange(len(pick.parts) + pick.has_zeros)
    places = builder.cast(pick.places, torch.int64)
    if sizes.is_one(pick.rows):  # Each expert runs on the only row, and the lookup checks the range.
        targets = numbered(builder, [pick.count])
        experts = call(aten.index_select.default, builder.constant(every), 0, places)
        return Routes(pick.places, experts, call(aten.add.Scalar, targets, 1), targets, targets)
    ordered = call(aten.topk.default, places, pick.count, 0, False)
    in_order, targets = builder.result(ordered, 0), builder.result(ordered, 1)
    # The kernels refuse a divisor of zero, even in a call that has no tokens.
    rows = call(aten.clamp.default, call(aten.full.default, [1], pick.rows, dtype=torch.int64), 1)
    experts = call(aten.div.Tensor_mode, in_order, rows, rounding_mode="floor")
    ones = call(aten.full.default, [pick.count], 1, dtype=torch.int64)
    counts = call(aten.scatter_add.default, builder.constant(torch.zeros_like(every)), 0, experts, ones)
    ends = call(aten.index_select.default, call(aten.cumsum.default, counts, 0), 0, experts)
    return Routes(pick.places, experts, ends, call(aten.remainder.Tensor, in_order, rows), targets)
