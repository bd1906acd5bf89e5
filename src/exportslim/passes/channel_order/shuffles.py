"""Chains of reshapes and permutes that reorder the positions of one axis, and do no more."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from torch.fx import Node

from exportslim.analysis.index_maps import chain_ending_at, is_mapped, map_of
from exportslim.axes.elementwise import is_uniform
from exportslim.graph.builder import Builder
from exportslim.graph.nodes import arguments, shape_of, source_of
from exportslim.passes.context import Context

# An axis, and for each of its positions the one that it is taken from.
Reordering: TypeAlias = tuple[int, list[int]]


@dataclass
class Shuffle:
    chain: list[Node]  # operators that treat every element alike may stand between the others
    on_source: Reordering | None  # as seen in the source's shape
    on_result: Reordering | None

    @property
    def source(self) -> Node:
        return source_of(self.chain[0])

    @property
    def result(self) -> Node:
        return self.chain[-1]

    def without_movement(self, builder: Builder, x: Node) -> Node:
        """The chain's arithmetic alone, on ``x``."""
        for node in self.chain:
            if not is_mapped(node):
                x = builder.rebuild(node, {next(iter(arguments(node))): x})
        return x


def shuffles_in(context: Context) -> Iterator[Shuffle]:
    """The longest of any that overlap, in order."""

    def may_join(node: Node) -> bool:
        return (is_mapped(node) or is_uniform(node)) and context.is_free(node)

    found, taken = [], set()
    for node in reversed(list(context.candidates(is_mapped))):
        if node in taken or context.costs.is_weight(node):
            continue
        chain = chain_ending_at(node, may_join)
        if (moves := map_of(chain)) is None or len(moves.factors) < 2:
            continue
        views = [moves.as_reordering(shape_of(x)) for x in (source_of(chain[0]), node)]
        if any(views):
            found.append(Shuffle(chain, *views))
            taken.update(chain)
    return reversed(found)
