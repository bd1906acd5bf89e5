"""Which tensors are read only at the needed positions.

The axes that count positions are found by following the keys of attention through the axis rules. Demand then
flows backward: a call may be computed on the needed positions alone if all its readers need no others.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from torch.fx import Node

from exportslim.analysis.axes import Factor, counterparts, mixes_positions, site_with_rule
from exportslim.graph import sizes
from exportslim.graph.editor import Editor
from exportslim.graph.journal import label_of
from exportslim.graph.nodes import is_getitem, name_of, results_of, source_of
from exportslim.lowering.padding.masks import Masks
from exportslim.lowering.padding.reads import Gated, Picked, partial_read
from exportslim.ops.families import is_reshape
from exportslim.ops.qdq import is_dequantize
from exportslim.ops.quantized import per_token
from exportslim.ops.sites import Port, Site, site_of

# For each tensor of a call, the factors along which it has the needed positions alone.
Plan: TypeAlias = dict[Port, set[Factor]]


class Demand:
    """The calls that may skip positions, in the order of the graph, and what reads their results.

    Attributes:
        sparse: For each tensor, the factors along which no reader needs every position.
        before_the_network: The calls that say which positions are needed, and so are computed in full.
        obstacle: In words, the call that reads every position.
    """

    def __init__(self, editor: Editor, masks: Masks):
        self._editor, self._masks, nodes = editor, masks, editor.module.graph.nodes
        self.sites = {node: site for node in nodes if (site := _site_of(node))}
        self._mixes = {each.mix.node for each in masks.attentions}
        self.before_the_network: set[Node] = set()
        self._compute_first(masks.tensors)
        self._positions = self._position_axes()
        self.sparse = defaultdict(set, {node: set(factors) for node, factors in self._positions.items()})
        self.compact: dict[Site, Plan] = {}
        self.obstacle = "they are a small part of the work"
        self._reads: list[tuple[Node, Factor, Gated | Picked]] = []
        for node in reversed(nodes):
            if not is_getitem(node) and not self._reads_only_a_size(node):
                self._visit(node)
        self.compact = dict(reversed(self.compact.items()))

    @property
    def factors(self) -> dict[Node, set[Factor]]:
        """The factors along which each result of a compact call skips positions."""
        return {port.node: plan[port] for site, plan in self.compact.items() for port in site.outputs}

    @property
    def reads(self) -> list[Gated | Picked]:
        """The reads of compact tensors by the calls that are left as they are."""
        factors = self.factors
        return [read for x, factor, read in self._reads if factor in factors.get(x, ())]

    def _position_axes(self) -> dict[Node, set[Factor]]:
        found: dict[Node, set[Factor]] = defaultdict(set)
        waiting = [(port.node, factor) for mix in self._mixes for port, factor in _keys_of(self.sites[mix])]
        while waiting:
            x, factor = waiting.pop()
            if factor not in found[x]:
                found[x].add(factor)
                for site in filter(
                    None, map(self.sites.get, [source_of(x) if is_getitem(x) else x, *x.users])
                ):
                    waiting += self._linked(site, x, factor)
        return found

    def _linked(self, site: Site, x: Node, factor: Factor) -> Iterator[tuple[Node, Factor]]:
        length = self._masks.length
        for port in (port for port in (*site.inputs, *site.outputs) if port.node is x):
            for other, at in counterparts(site, port, factor, length):
                if sizes.quotient(other.shape[at.dim], at.stride * length) is not None:
                    yield other.node, at

    def _reads_only_a_size(self, node: Node) -> bool:
        return name_of(node) == "sym_size" and self._editor.symbols(node.graph).explain(source_of(node))

    def _visit(self, node: Node) -> None:
        self._editor.focus, site = node, self.sites.get(node)
        if site is None:
            for x in node.all_input_nodes:
                self._limit(node, x, set())
        elif node not in self.before_the_network and any((plan := self._plan(site)).values()):
            self.compact[site] = plan
            for port in site.inputs:
                self._limit(node, port.node, plan[port])
        else:
            for port in site.inputs:
                reads = {
                    at: partial_read(site, port, at, self._masks) for at in _in_order(self.sparse[port.node])
                }
                self._reads += [(port.node, at, read) for at, read in reads.items() if read]
                self._compute_first(x for read in reads.values() if read for x in read.sources)
                self._limit(node, port.node, {at for at, read in reads.items() if read})

    def _limit(self, reader: Node, x: Node, factors: set[Factor]) -> None:
        is_ended = self.sparse[x] and not self.sparse[x] & factors and x not in self._masks.early
        if is_ended and self._is_to_blame(reader):
            is_output = reader.op == "output"
            self.obstacle = "the program returns them" if is_output else f"{label_of(reader)} reads them"
        self.sparse[x] &= factors

    def _is_to_blame(self, reader: Node) -> bool:
        """Return whether a call needs every position for its own sake, and not for that of its readers."""
        results = results_of(reader).values()
        is_asked_for_all = any(self._positions.get(x) and not self.sparse[x] for x in results)
        return not is_asked_for_all and self.sites.get(reader) not in self.compact

    def _plan(self, site: Site) -> Plan:
        plan: Plan = {port: set() for port in (*site.inputs, *site.outputs)}
        if site.node in self._mixes:
            for port, factor in _keys_of(site):
                plan[port].add(factor)
        for first in site.outputs[:1]:
            for factor in _in_order(self.sparse[first.node]):
                others = list(counterparts(site, first, factor, self._masks.length))
                is_free = all(
                    at.dim != taken.dim for port, at in [(first, factor), *others] for taken in plan[port]
                )
                if is_free and self._can_skip(site, factor, others):
                    for port, at in [(first, factor), *others]:
                        plan[port].add(at)
        return plan

    def _can_skip(self, site: Site, factor: Factor, others: list[tuple[Port, Factor]]) -> bool:
        # The keys that a masked softmax skips have no weight, so the others' weights stay as they were.
        keys = site.rule.whole if site.node in self._masks.steps else ()
        if mixes_positions(site, site.outputs[0].own_labels[factor.dim], except_for=keys):
            return False
        if site.rule.summed and any(self._is_weight(port.node) for port, _ in others):
            return False
        is_asked = all(at in self.sparse[port.node] for port, at in others if port in site.outputs)
        return is_asked and (bool(others) or not is_reshape(site.node))

    def _is_weight(self, x: Node) -> bool:
        return self._editor.stored(source_of(x) if is_dequantize(x) else x) is not None

    def _compute_first(self, nodes: Iterable[Node]) -> None:
        waiting = list(nodes)
        while waiting:
            if (node := waiting.pop()) not in self.before_the_network:
                self.before_the_network.add(node)
                waiting += node.all_input_nodes


def _site_of(node: Node) -> Site | None:
    return (
        site_of(node, rule)
        if node.op == "call_function" and (rule := per_token(node))
        else site_with_rule(node)
    )


def _keys_of(mix: Site) -> list[tuple[Port, Factor]]:
    """Return the axis of the weights and of the values that attention's second product sums over."""
    (label,) = mix.rule.summed
    return [(port, Factor(dim)) for port in mix.inputs for dim in port.dims(label)]


def _in_order(factors: set[Factor]) -> list[Factor]:
    """Sort the factors, so that the same program gives the same file."""
    return sorted(factors, key=lambda factor: str(factor.key))
