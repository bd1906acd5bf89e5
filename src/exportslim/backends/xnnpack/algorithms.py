"""The faster algorithms for float32 convolutions, with what each saves and what it adds to the file.

Each is built on trial and priced by the operations that it emits. It is offered if it saves time over the
target's family of processors as a whole, and costs none on the one that matters most. The calls that read
equal weights change together, since the file holds those once.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import Node

from exportslim.backends.delegate import Algorithm
from exportslim.backends.timing import portable_time
from exportslim.backends.xnnpack.cost import BOUNDARY_COST
from exportslim.backends.xnnpack.operation_times import time_of
from exportslim.backends.xnnpack.operators import Fragment, select
from exportslim.backends.xnnpack.processors import Processors
from exportslim.backends.xnnpack.rewrites import im2col, winograd
from exportslim.driver.context import Context
from exportslim.graph import sizes
from exportslim.graph.builder import Builder
from exportslim.graph.nodes import arguments, dtype_of, is_tensor, name_of, shape_of
from exportslim.graph.signature import fingerprint_of
from exportslim.ops.work import Kind, work_of

_LEAST_SPEEDUP = 1.05  # The estimates cannot tell less from none.
_LARGEST_WEIGHT = 1e37  # Sums of nine larger ones may overflow.


class _Form(NamedTuple):
    name: str
    applies: Callable[[Node], bool]
    build: Callable[[Builder, Node], Node]


def _winograd(name: str, tile: winograd.Tile) -> _Form:
    applies = functools.partial(winograd.can_tile, tile)
    return _Form(f"Winograd's {name}", applies, functools.partial(winograd.in_tiles, tile))


_FORMS = (
    _winograd("F(2x2, 3x3)", (2, 2)),
    _winograd("F(2, 3) down the columns", (2, 1)),
    _winograd("F(2, 3) along the rows", (1, 2)),
    _Form("im2col", im2col.can_copy_windows, im2col.on_copied_windows),
)


class _Call(NamedTuple):
    context: Context
    node: Node

    @property
    def weight(self) -> Node:
        return arguments(self.node)["weight"]


@dataclass(frozen=True)
class _Estimate:
    times: list[float]  # on each member of the family
    weight_bytes: int


def is_convolution(node: Node) -> bool:
    """Return whether the call is an ordinary float32 convolution, which is not depthwise or transposed."""
    if name_of(node) != "xnnpack::convolution" or dtype_of(node) != torch.float32:
        return False
    args = arguments(node)
    return not args["transposed"] and sizes.hint(shape_of(args["weight"])[1]) > 1


def algorithms_in(contexts: Sequence[Context], processors: Processors) -> list[list[Algorithm]]:
    """Return the alternatives for each weight that has any."""
    calls = [_Call(context, node) for context in contexts for node in context.candidates(is_convolution)]
    layers: dict[object, list[_Call]] = collections.defaultdict(list)
    for call in calls:
        weight = call.context.editor.constant(call.weight)
        if weight is not None and weight.abs().max() < _LARGEST_WEIGHT:
            layers[fingerprint_of(weight)].append(call)
    whole = _sum([_estimate(call.node, call.node, processors) for call in calls])
    found = (_algorithms_for(layer, whole, processors) for layer in layers.values())
    return [alternatives for alternatives in found if alternatives]


def _algorithms_for(calls: list[_Call], whole: _Estimate, processors: Processors) -> list[Algorithm]:
    if not all(map(_has_constant_bias, calls)):
        return []
    before = _sum([_estimate(call.node, call.node, processors) for call in calls])
    nodes = {call.node for call in calls}
    stays = any(reader not in nodes for call in calls for reader in call.weight.users)
    found = []
    for form in _FORMS:
        if not all(form.applies(call.node) for call in calls):
            continue
        after = _sum([_on_trial(form, call, processors) for call in calls])
        old, new = sum(before.times), sum(after.times)
        if old >= new * _LEAST_SPEEDUP and before.times[-1] >= after.times[-1]:
            growth = after.weight_bytes - (0 if stays else before.weight_bytes)
            found.append(
                Algorithm(
                    form.name,
                    growth,
                    saving=(old - new) / sum(whole.times),
                    apply=functools.partial(_apply, form, calls),
                    decline=functools.partial(_decline, calls),
                )
            )
    return found


def _has_constant_bias(call: _Call) -> bool:
    bias = arguments(call.node)["bias"]
    return bias is None or call.context.editor.constant(bias) is not None


def _apply(form: _Form, calls: list[_Call]) -> None:
    for context, node in calls:
        builder = context.builder(node)
        result = form.build(builder, node)
        is_view = name_of(result) == "slice"  # Its readers may count on the strides of a whole tensor.
        context.replace(
            node, builder.clone(result) if is_view else result, f"ran a convolution by {form.name}"
        )


def _decline(calls: list[_Call], reason: str) -> None:
    for context, node in calls:
        context.journal.skipped(node, reason)


def _on_trial(form: _Form, call: _Call, processors: Processors) -> _Estimate:
    builder = call.context.builder(call.node)
    estimate = _estimate(form.build(builder, call.node), call.node, processors)
    call.context.discard(builder.created)
    return estimate


def _estimate(result: Node, convolution: Node, processors: Processors) -> _Estimate:
    """Price all that lies between the operands of a convolution and a node that gives its result."""
    operations, outside, nodes = [], 0.0, [result]
    for node in nodes:
        if isinstance(fragment := select(node), Fragment):
            operations += fragment.operations
        elif (work := work_of(node)) and work.kind is not Kind.VIEW:
            outside += portable_time(work) + BOUNDARY_COST
        sources = (
            fragment.reads if isinstance(fragment, Fragment) else filter(is_tensor, node.all_input_nodes)
        )
        nodes += [x for x in sources if x not in nodes and x not in convolution.all_input_nodes]
    times = [outside + sum(time_of(each, rates) for each in operations) for rates in processors.members]
    return _Estimate(times, sum(x.bytes for each in operations for x in each.inputs if x.load))


def _sum(estimates: Sequence[_Estimate]) -> _Estimate:
    """Return the estimate for several calls, which share their weights."""
    times = [sum(each) for each in zip(*(estimate.times for estimate in estimates), strict=True)]
    return _Estimate(times, max((estimate.weight_bytes for estimate in estimates), default=0))
