"""XNNPACK as a ``Delegate``: what lowering needs to know to write its calls without a partitioner."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from exportslim.backends.delegate import Algorithm, Compiled
from exportslim.backends.target import Pass
from exportslim.backends.xnnpack import nhwc
from exportslim.backends.xnnpack.algorithms import algorithms_in, is_convolution
from exportslim.backends.xnnpack.cost import BOUNDARY_COST, is_declared, saving_of
from exportslim.backends.xnnpack.empty_batches import refusing_empty_batches
from exportslim.backends.xnnpack.joining import in_dim_order, joined
from exportslim.backends.xnnpack.operators import Fragment, select
from exportslim.backends.xnnpack.peephole import simplified
from exportslim.backends.xnnpack.processors import Processors
from exportslim.backends.xnnpack.rewrites import (
    arithmetic,
    convolutions,
    movement,
    norms,
    precision,
    upsampling,
)
from exportslim.backends.xnnpack.subgraph import Subgraph
from exportslim.driver.context import Context
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import name_of, rank_of, source_of
from exportslim.ops.families import PERMUTES, RESHAPES

# Decomposing movement gains nothing, and the casts around a float16 batch norm would keep it from folding.
_KEPT = RESHAPES | PERMUTES | {norms.BATCH_NORM}


@dataclass(frozen=True)
class XnnpackDelegate:
    processors: Processors

    backend_id = "XnnpackBackend"
    stock_target = "xnnpack-stock"
    call_cost = BOUNDARY_COST
    most_arguments = 4096
    widened_dtypes = (torch.bfloat16,)

    prepare = staticmethod(nhwc.expose_boundary_formats)
    is_pinned = staticmethod(nhwc.is_at_boundary)
    has_algorithms = staticmethod(is_convolution)
    join = staticmethod(joined)

    @property
    def passes(self) -> Mapping[str, Pass]:
        return {
            "norms": norms.decompose_norms,
            "convolutions": _rewrite_convolutions,
            "arithmetic": _rewrite_arithmetic,
            "movement": movement.gather_by_slices,
            "channels_last": lambda context: nhwc.to_channels_last(context, self.select),
        }

    def keeps(self, node: Node) -> bool:
        if name_of(node) in nhwc.WINDOWS:
            # A volume is legalized into images, and such a resize into lookups and arithmetic.
            return rank_of(source_of(node)) <= 4 and not nhwc.resizes_to_a_dynamic_size(node)
        return name_of(node) in _KEPT or is_declared(node)

    def algorithms(self, contexts: Sequence[Context]) -> Sequence[Sequence[Algorithm]]:
        return algorithms_in(contexts, self.processors)

    def select(self, node: Node, editor: Editor) -> Fragment | str:
        return select(node, editor, self._lacking, self.processors)

    def saving(self, node: Node) -> float:
        return saving_of(self.processors.rates, node)

    def compile(
        self, graph: Subgraph, input_orders: Sequence[Sequence[int]], output_orders: Sequence[Sequence[int]]
    ) -> Compiled:
        from exportslim.backends.xnnpack.serialization import serialized

        subgraph = refusing_empty_batches(simplified(in_dim_order(graph, input_orders, output_orders)))
        return Compiled(*serialized(subgraph), subgraph.peak_bytes)

    @functools.cached_property
    def _lacking(self) -> frozenset[str]:
        from exportslim.backends.xnnpack.serialization import lacking_kinds

        return lacking_kinds()


def _rewrite_arithmetic(context: Context) -> None:
    arithmetic.split_factors(context)
    arithmetic.move_negations(context)
    precision.promote_operands(context)


def _rewrite_convolutions(context: Context) -> None:
    convolutions.split_large_depthwise(context)
    upsampling.convolve_before_upsampling(context)
