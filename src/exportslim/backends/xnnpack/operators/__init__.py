"""One declaration an operator: when XNNPACK computes it as PyTorch does, and how it is emitted."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch.fx import Node

from exportslim.backends.xnnpack.emitter import Refused, require
from exportslim.backends.xnnpack.operators import (
    convolutions,
    elementwise,
    movement,
    pooling,
    powers,
    products,
    quantized,
    reductions,
    winograd,
)
from exportslim.backends.xnnpack.processors import ANY, Processors
from exportslim.backends.xnnpack.subgraph import Operation, Value
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import dtype_of, is_tensor

__all__ = [
    "Fragment",
    "convolutions",
    "elementwise",
    "movement",
    "pooling",
    "powers",
    "products",
    "quantized",
    "reductions",
    "select",
    "winograd",
]


@dataclass(frozen=True)
class Fragment:
    """The operations that compute one node from the nodes that it reads."""

    operations: list[Operation]
    reads: dict[Node, Value]
    literals: dict[Value, torch.Tensor]
    result: Value


def select(
    node: Node, editor: Editor | None = None, lacking: Collection[str] = (), processors: Processors = ANY
) -> Fragment | str:
    """Return how XNNPACK computes a node, or why it cannot."""
    emitter = quantized.CodesEmitter(editor, lacking, processors)
    try:
        require(is_tensor(node), "it gives no single tensor")
        result = emitter.compute(node)
        require(result.dtype == dtype_of(node), "its result has another dtype than its operands")
    except Refused as refusal:
        return str(refusal)
    return Fragment(emitter.operations, emitter.reads, emitter.literals, result)
