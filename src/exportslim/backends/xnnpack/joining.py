"""Joining the fragments of a region into one subgraph, whose boundary is as the runtime hands it over."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch.fx import Node

from exportslim.backends.xnnpack.operators import Fragment
from exportslim.backends.xnnpack.subgraph import Operation, Subgraph, Value


def joined(
    fragments: Mapping[Node, Fragment],
    operands: Sequence[Node],
    literals: Mapping[Value, Node],
    results: Sequence[Node],
) -> Subgraph:
    values: dict[Node, Value] = {}  # the first that stands for each node
    operations = []
    for node, fragment in fragments.items():
        sources = [*fragment.reads.items(), *((literals[value], value) for value in fragment.literals)]
        bound = {value: values.setdefault(source, value) for source, value in sources}
        operations += [
            replace(
                each, inputs=[bound.get(x, x) for x in each.inputs], debug_handle=node.meta["debug_handle"]
            )
            for each in fragment.operations
        ]
        values[node] = bound.get(fragment.result, fragment.result)
    return Subgraph([values[x] for x in operands], operations, [values[x] for x in results])


def in_dim_order(
    subgraph: Subgraph, input_orders: Sequence[Sequence[int]], output_orders: Sequence[Sequence[int]]
) -> Subgraph:
    """Transpose at the boundary, since the runtime presents each argument's axes in their order in memory."""
    entering, leaving, inputs, outputs = [], [], [], []
    for value, order in zip(subgraph.inputs, input_orders, strict=True):
        inputs.append(replace(value, shape=[value.shape[dim] for dim in order]))
        entering.append(_transpose(inputs[-1], value, [order.index(dim) for dim in range(len(order))]))
    for value, order in zip(subgraph.outputs, output_orders, strict=True):
        outputs.append(replace(value, shape=[value.shape[dim] for dim in order]))
        leaving.append(_transpose(value, outputs[-1], list(order)))
    return Subgraph(inputs, [*entering, *subgraph.operations, *leaving], outputs)


def _transpose(x: Value, result: Value, order: list[int]) -> Operation:
    return Operation("StaticTranspose", [x], result, {"num_dims": len(order), "perm": order})
