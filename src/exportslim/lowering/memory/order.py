"""Ordering a graph's calls so that the most bytes that are alive at once are few.

The search extends all prefixes by one call at a time. Prefixes with the same calls have the same tensors
alive, so only the one with the least peak is kept. That is exact until a graph has more sets of calls than
the beam is wide, which takes many parallel branches.
"""

import heapq
import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from torch.fx import Graph, Node

from exportslim.graph.nodes import bytes_of, is_getitem, name_of, operator_of, output_node, source_of
from exportslim.ops import effects

_WIDEST_BEAM, _NARROWEST_BEAM = 512, 8
_PREFIXES = 1 << 15  # in all, so that a large graph takes no longer


class _Prefix(NamedTuple):
    peak: int
    alive: int
    ready: tuple[int, ...]
    calls: tuple | None  # The last call, and those before it in the same form.


def order_for_least_peak(graph: Graph, inputs: Collection[Node], state: Collection[Node]) -> bool:
    """Reorder the graph if that lowers its peak, and return whether it did.

    Args:
        inputs: The placeholders that take planned memory until their last reader has run.
        state: The written buffers. Their readers keep their order, so that updates can be in place.
    """
    if any(operator_of(node) and effects.written_by(node) for node in graph.nodes):
        return False
    search = _Search(graph, inputs, state)
    peak, order = search.best()
    if peak >= search.peak_of(range(len(search.calls))):
        return False
    output = output_node(graph)
    for node in (node for index in order for node in search.group_of(search.calls[index])):
        output.prepend(node)
    return True


def peak_bytes(graph: Graph, inputs: Collection[Node]) -> int:
    search = _Search(graph, inputs, ())
    return search.peak_of(range(len(search.calls)))


def _is_scratch(node: Node) -> bool:
    """Whether the node only reserves memory for one call."""
    return getattr(node.target, "__name__", "") == "alloc" and len(node.users) == 1


def _owner_of(node: Node) -> Node:
    """Return the node whose memory holds a value. The runtime gives a reshape that of its operand."""
    is_shared = name_of(node) == "view" and all(user.op != "output" for user in node.users)
    return _owner_of(source_of(node)) if is_shared else node


class _Search:
    """Calls are known by their index in the graph's order, and sets of them are the bits of an integer."""

    def __init__(self, graph: Graph, inputs: Collection[Node], state: Collection[Node]):
        self.calls = [
            x for x in graph.nodes if x.op == "call_function" and not (is_getitem(x) or _is_scratch(x))
        ]
        index = {node: at for at, call in enumerate(self.calls) for node in self.group_of(call)}
        self._needs = [0] * len(self.calls)
        self._followers: list[set[int]] = [set() for _ in self.calls]
        edges = [(x, node) for node in index for x in node.all_input_nodes if x in index]
        for fixed in ([x for x in self.calls if effects.is_random(x)], *(sorted(x.users) for x in state)):
            edges += itertools.pairwise(x for x in fixed if x in index)
        for before, after in ((index[a], index[b]) for a, b in edges if index[a] != index[b]):
            self._needs[after] |= 1 << before
            self._followers[before].add(after)

        tensors = [x for x in index if _owner_of(x) is x and not any(map(is_getitem, x.users))]
        readers = {x: 1 << index[x] for x in tensors} | dict.fromkeys(inputs, 0)
        for node in graph.nodes:
            for tensor in filter(readers.__contains__, map(_owner_of, node.all_input_nodes)):
                readers[tensor] |= 1 << index.get(node, len(self.calls))  # A result stays to the end.
        self._at_first = sum(map(bytes_of, inputs))
        self._written = [sum(bytes_of(x) for x in self.group_of(call) if x in readers) for call in self.calls]
        self._may_free = [
            [
                (readers[x], bytes_of(x))
                for x in {*group, *(_owner_of(y) for x in group for y in x.all_input_nodes)}
                if x in readers
            ]
            for group in map(self.group_of, self.calls)
        ]

    @staticmethod
    def group_of(call: Node) -> list[Node]:
        """Return a call with the nodes that go wherever it goes."""
        fetches = [
            x for x in call.all_input_nodes if _is_scratch(x) or (x.op == "get_attr" and len(x.users) == 1)
        ]
        return [*fetches, call, *_parts_of(call)]

    def peak_of(self, order: Collection[int]) -> int:
        done, prefix = 0, _Prefix(self._at_first, self._at_first, (), None)
        for call in order:
            done |= 1 << call
            prefix = self._extended(prefix, call, done)
        return prefix.peak

    def best(self) -> tuple[int, list[int]]:
        ready = tuple(at for at, needs in enumerate(self._needs) if not needs)
        beam = {0: _Prefix(self._at_first, self._at_first, ready, None)}
        width = max(_NARROWEST_BEAM, min(_WIDEST_BEAM, _PREFIXES // max(len(self.calls), 1)))
        for _ in self.calls:
            longer: dict[int, _Prefix] = {}
            for done, prefix in beam.items():
                for call in prefix.ready:
                    extended = self._extended(prefix, call, more := done | 1 << call)
                    if more not in longer or extended.peak < longer[more].peak:
                        longer[more] = extended
            beam = dict(heapq.nsmallest(width, longer.items(), key=lambda item: item[1][:2]))
        (found,) = beam.values()
        order, calls = [], found.calls
        while calls:
            last, calls = calls
            order.append(last)
        return found.peak, order[::-1]

    def _extended(self, prefix: _Prefix, call: int, done: int) -> _Prefix:
        during = prefix.alive + self._written[call]
        freed = sum(size for readers, size in self._may_free[call] if not readers & ~done)
        ready = [x for x in prefix.ready if x != call] + [
            x for x in self._followers[call] if not self._needs[x] & ~done
        ]
        return _Prefix(max(prefix.peak, during), during - freed, tuple(sorted(ready)), (call, prefix.calls))


def _parts_of(node: Node) -> Iterator[Node]:
    for part in filter(is_getitem, node.users):
        yield part
        yield from _parts_of(part)
