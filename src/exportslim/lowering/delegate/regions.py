"""Partitioning a flat graph into few regions for the delegate, in near-linear time.

A node's level counts the times that a path to it leaves the delegate. The delegated nodes of one level
are one region. No path leaves a region and comes back, so the regions are acyclic, and there are as few
as the longest path allows.
"""

import collections
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import networkx
from networkx.utils import UnionFind
from torch.fx import Node

from exportslim.backends.delegate import Delegate, Fragment
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import is_getitem, name_of, source_of
from exportslim.ops import effects
from exportslim.ops.families import EXPANDS, PERMUTES, is_reshape
from exportslim.ops.qdq import is_conversion

_NOT_WORTH_IT = "entering the delegate would cost more than it saves"


@dataclass(eq=False)
class Region:
    fragments: dict[Node, Fragment]  # in order
    results: list[Node]

    @property
    def inputs(self) -> list[Node]:
        read = (x for fragment in self.fragments.values() for x in fragment.reads)
        return [x for x in dict.fromkeys(read) if x not in self.fragments]


class Partition:
    """The regions of a graph, and the order in which they and the other live nodes run.

    Attributes:
        refusals: Why each call that is left over is.
    """

    def __init__(self, editor: Editor, delegate: Delegate):
        self._editor, self._graph, self._delegate = editor, editor.module.graph, delegate
        self._fragments: dict[Node, Fragment] = {}
        self.refusals: dict[Node, str] = {}
        self._live = self._live_nodes(selecting=True)
        self._leave_out_boundary_views(self._levels())
        self._live = self._live_nodes()  # a view that is left out reads the sizes in its shape
        self._leave_out_small_components(self._levels())
        self._live = self._live_nodes()
        self.regions = list(self._regions(self._levels()))
        self.schedule = self._schedule()

    def _sources(self, node: Node) -> Collection[Node]:
        return self._fragments[node].reads if node in self._fragments else node.all_input_nodes

    def _live_nodes(self, selecting: bool = False) -> dict[Node, list[Node]]:
        """Return the readers of each node that must run, and if asked, select fragments on the way.

        It goes backward, so that a node which a fragment looks past is dead unless another reads it.
        """
        readers: dict[Node, list[Node]] = {}
        for node in reversed(self._graph.nodes):
            if node not in readers and node.op == "call_function" and is_removable(node):
                continue
            readers.setdefault(node, [])
            if selecting and node.op == "call_function":
                self._editor.focus = node
                if not isinstance(found := self._delegate.select(node, self._editor), str):
                    self._fragments[node] = found
                elif is_getitem(node):
                    self.refusals[source_of(node)] = found
                else:
                    self.refusals.setdefault(node, found)
            for source in self._sources(node):
                readers.setdefault(source, []).append(node)
        return {node: readers[node] for node in self._graph.nodes if node in readers}

    def _levels(self) -> dict[Node, int]:
        levels: dict[Node, int] = {}
        last_draw = 0
        for node in self._live:
            leaves = node not in self._fragments
            levels[node] = max(
                (levels[x] + (leaves and x in self._fragments) for x in self._sources(node)), default=0
            )
            if leaves and effects.is_random(node):  # draws keep their order
                levels[node] = last_draw = max(levels[node], last_draw)
        # Movement goes with its readers, so that the boundary holds the tensor that is there anyway.
        for node, readers in reversed(self._live.items()):
            is_movement = is_reshape(node) or name_of(node) in (*PERMUTES, *EXPANDS, "clone")
            if (
                is_movement
                and node in self._fragments
                and readers
                and all(x in self._fragments for x in readers)
            ):
                levels[node] = min(levels[reader] for reader in readers)
        return levels

    def _leave_out_boundary_views(self, levels: dict[Node, int]) -> None:
        """Leave to the runtime a reshape at a region's edge, which is free there and a copy inside."""

        def is_beside(view: Node, other: Node) -> bool:
            return other in self._fragments and levels[other] == levels[view]

        for view in filter(is_reshape, self._live):
            if view in self._fragments and not is_beside(view, source_of(view)):
                del self._fragments[view]
        for view in filter(is_reshape, reversed(self._live)):
            if view in self._fragments and not any(
                x.op == "output" or is_beside(view, x) for x in self._live[view]
            ):
                del self._fragments[view]

    def _leave_out_small_components(self, levels: dict[Node, int]) -> None:
        """A connected part of a region must save something, and the region more than its call costs."""
        parts: UnionFind[Node] = UnionFind(self._fragments)
        for node, fragment in self._fragments.items():
            parts.union(
                node, *(x for x in fragment.reads if x in self._fragments and levels[x] == levels[node])
            )
        savings: dict[Node, float] = collections.defaultdict(float)
        for node in self._fragments:
            savings[parts[node]] += self._delegate.saving(node)
        by_level: dict[int, float] = collections.defaultdict(float)
        for part, saving in savings.items():
            by_level[levels[part]] += max(saving, 0)
        for node in list(self._fragments):
            if savings[parts[node]] <= 0 or by_level[levels[node]] <= self._delegate.call_cost:
                del self._fragments[node]
                self.refusals[source_of(node) if is_getitem(node) else node] = _NOT_WORTH_IT

    def _regions(self, levels: dict[Node, int]) -> Iterator[Region]:
        groups: dict[int, list[dict[Node, Fragment]]] = collections.defaultdict(lambda: [{}])
        arguments: collections.Counter[int] = collections.Counter()  # at most, of each level's last group
        for node in filter(self._fragments.__contains__, self._live):
            level, fragment = levels[node], self._fragments[node]
            needed = len(fragment.reads) + len(fragment.literals) + 1
            if arguments[level] + needed > self._delegate.most_arguments:
                groups[level].append({})
                arguments[level] = 0
            groups[level][-1][node] = fragment
            arguments[level] += needed
        for members in (group for level in sorted(groups) for group in groups[level]):
            yield Region(
                members, [x for x in members if any(reader not in members for reader in self._live[x])]
            )

    def _schedule(self) -> list[Node | Region]:
        """Return an order as near to the graph's own as the regions allow, to keep lifetimes short."""
        owners = {node: region for region in self.regions for node in region.fragments}
        steps = {
            node: owners.get(node, node) for node in self._live if node.op not in ("placeholder", "output")
        }
        places = {step: place for place, step in enumerate(steps.values())}
        order: networkx.DiGraph = networkx.DiGraph()
        order.add_nodes_from(places)
        order.add_edges_from(
            (steps[x], step)
            for node, step in steps.items()
            for x in self._sources(node)
            if steps.get(x, step) is not step
        )
        networkx.add_path(order, [node for node in steps if node not in owners and effects.is_random(node)])
        return list(networkx.lexicographical_topological_sort(order, key=places.__getitem__))


def is_removable(node: Node) -> bool:
    return (
        effects.is_pure(node)
        or name_of(node) == "_assert_tensor_metadata"
        or "::choose_qparams" in name_of(node)
        or is_conversion(node)
    )
