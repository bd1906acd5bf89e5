"""Rebuilding calls on the needed positions alone."""

import torch
from torch.fx import Node

from exportslim.analysis.axes import Factor, counterparts
from exportslim.graph import sizes
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import is_getitem, name_of, shape_of, source_of, value_of
from exportslim.graph.sizes import Shape, Size
from exportslim.lowering.padding.demand import Demand
from exportslim.lowering.padding.selection import Selection
from exportslim.ops.qdq import is_dequantize
from exportslim.ops.quantized import per_token
from exportslim.ops.sites import Port, Site

aten = torch.ops.aten

_Factors = frozenset[Factor]


def compact(editor: Editor, demand: Demand, selection: Selection) -> None:
    """Rebuild the compact calls. Any other reader gets their results back in full, with zeros for padding."""
    forms, plans = (
        _Forms(demand, selection),
        {site.node: (site, plan) for site, plan in demand.compact.items()},
    )
    results = demand.factors
    for node in list(editor.module.graph.nodes):
        builder, editor.focus = Builder(editor, node), node
        if node in plans:
            site, plan = plans[node]
            forms.rebuild(builder, site, {port: frozenset(factors) for port, factors in plan.items()})
        elif name_of(node) == "sym_size" and source_of(node) in results:
            node.replace_all_uses_with(builder.size(value_of(node)))
            editor.erase(node)
        elif not is_getitem(node):
            for x in filter(results.__contains__, node.all_input_nodes):
                node.replace_input_with(x, forms.fetch(builder, x, frozenset()))
    for node in reversed(list(editor.module.graph.nodes)):
        if (node in plans or node in results) and not node.users:
            editor.erase(node)


class _Forms:
    """Each tensor in each form that is asked for, by the factors along which it skips positions."""

    def __init__(self, demand: Demand, selection: Selection):
        self._sites, self._selection = demand.sites, selection
        self._made: dict[Node, dict[_Factors, Node]] = {}

    def rebuild(self, builder: Builder, site: Site, plan: dict[Port, _Factors]) -> None:
        operands = [self.fetch(builder, port.node, plan[port]) for port in site.inputs]
        shapes = [self._shape(port.shape, plan[port]) for port in site.outputs]
        for port, result in zip(site.outputs, site.rebuild(builder, operands, {}, shapes), strict=True):
            self._made.setdefault(port.node, {})[plan[port]] = result

    def fetch(self, builder: Builder, x: Node, wanted: _Factors) -> Node:
        forms = self._made.setdefault(x, {frozenset(): x})
        if wanted not in forms:
            (held, result), *_ = forms.items()
            if not held and (site := self._conversion_of(x)) and (plan := self._plan(site, x, wanted)):
                self.rebuild(builder, site, plan)
                return forms[wanted]
            for factor in sorted(held ^ wanted, key=lambda factor: (factor in wanted, factor.dim)):
                result = self._moved(builder, result, shape_of(x), factor, is_wanted=factor in wanted)
            forms[wanted] = result
        return forms[wanted]

    def _conversion_of(self, x: Node) -> Site | None:
        """Return the call that gives ``x``, if a backend needs to see it right before the reader."""
        call = source_of(x) if is_getitem(x) else x
        return self._sites.get(call) if is_dequantize(call) or per_token(call) else None

    def _plan(self, site: Site, x: Node, wanted: _Factors) -> dict[Port, _Factors] | None:
        (own,) = (port for port in site.outputs if port.node is x)
        if any(own.own_labels[factor.dim] is None for factor in wanted):
            return None
        found = [
            each for factor in wanted for each in counterparts(site, own, factor, self._selection.length)
        ]
        ports = (*site.inputs, *site.outputs)
        return {port: frozenset(at for other, at in found if other is port) for port in ports} | {own: wanted}

    def _moved(self, builder: Builder, x: Node, whole: Shape, factor: Factor, is_wanted: bool) -> Node:
        """Return ``x`` with only the needed positions along a factor, or with all of them again."""
        selection, shape, dim = self._selection, shape_of(x), factor.dim
        outer = sizes.quotient(whole[dim], factor.stride * selection.length)
        before, after = ([] if sizes.is_one(size) else [size] for size in (outer, factor.stride))
        old, new = (selection.length, selection.count)[:: 1 if is_wanted else -1]
        x = builder.reshape(x, [*shape[:dim], *before, old, *after, *shape[dim + 1 :]])
        if not is_wanted:
            x = builder.call(
                aten.constant_pad_nd.default, x, [0, 0] * len([*after, *shape[dim + 1 :]]) + [0, 1]
            )
        index = selection.positions if is_wanted else selection.slots
        x = builder.call(aten.index_select.default, x, dim + len(before), index)
        return builder.reshape(x, [*shape[:dim], sizes.product([*before, new, *after]), *shape[dim + 1 :]])

    def _shape(self, whole: Shape, factors: _Factors) -> list[Size]:
        shape = list(whole)
        for factor in factors:
            others = sizes.quotient(shape[factor.dim], self._selection.length)
            shape[factor.dim] = sizes.product([others, self._selection.count])
        return shape
