"""Which steps to compute in pieces: the cheapest set, by a minimum cut.

A step can be narrowed only if all its readers are. Where a narrowed step reads one that is not, a
slice goes between them.
"""

import collections
import math
from collections.abc import Hashable

from torch.fx import Node

from exportslim.analysis.min_cut import NO, YES, Choices
from exportslim.driver.context import Context
from exportslim.graph import sizes
from exportslim.graph.journal import label_of
from exportslim.graph.nodes import dtype_of, is_getitem, name_of, source_of
from exportslim.graph.spans import Grid, Region, box_key, box_within, is_static, is_whole, shape_of_box
from exportslim.ops.qdq import is_qdq_edge
from exportslim.ops.quantized import per_token
from exportslim.ops.sites import Port
from exportslim.ops.work import work_of
from exportslim.passes.slices.demand import Demand, Reads, Step

_RELUCTANCE = 1e-3  # a step changes only for a gain, whatever rounding says


def place(context: Context, demand: Demand) -> set[Step]:
    """Return the steps to rebuild."""
    choices = Choices()
    for step in demand.steps:
        if not step.is_origin:
            frequency = context.costs.frequency(step.site.node.graph)
            whole, pieces = _own_costs(context, step)
            choices.pay(frequency * whole, unless=step)
            choices.pay(frequency * pieces + _RELUCTANCE * (1 + frequency * whole / 1e3), chosen=step)
    for tensor, reads in demand.reads.items():
        producer = demand.producers.get(tensor)
        for reader in reads.steps if producer else ():
            choices.require(producer, _choice(reader))
        is_folded = context.costs.is_static(tensor) and all(is_static(box) for _, _, box in reads.boxes)
        if reads.boxes and not is_folded:
            _pay_for_slices(context, choices, tensor, reads, producer)
    chosen = choices.solve() if demand.producers else set()
    narrowed = {step for step in demand.steps if step in chosen}
    return narrowed | {
        s for s in demand.steps if s.is_origin and demand.producers.get(s.site.inputs[0].node) in narrowed
    }


def _choice(step: Step) -> Hashable:
    return YES if step.is_origin else step


def _own_costs(context: Context, step: Step) -> tuple[float, float]:
    """Return the step's cost as it is, and its cost in pieces."""
    site, costs = step.site, context.costs
    if site.boundary:
        return 0, 0
    result = site.outputs[0]
    if step.own_box is not None:
        return costs.of_crop(dtype_of(result.node), site.inputs[0].shape, step.own_box), 0
    work, whole, pieces = work_of(site.node), costs.of(site.node), 0.0
    assert work
    for piece in step.cuts:
        passes_on = name_of(site.node) == "cat" and sum(box is not None for box in piece.operands) == 1
        if whole and not passes_on:
            pieces += costs.of_work(
                work.scaled(sizes.hinted_numel(piece.computed_shape) / sizes.hinted_numel(result.shape))
            )
        if trim := costs.of_crop(work.dtype, piece.computed_shape, piece.kept):
            pieces += math.inf if any(is_qdq_edge(result.node, user) for user in result.node.users) else trim
    return whole, pieces


def _pay_for_slices(
    context: Context, choices: Choices, tensor: Node, reads: Reads, producer: Step | None
) -> None:
    """Readers of one box share its slice, which is taken from the whole tensor or from a piece."""
    askers: dict[Hashable, list[tuple[Step, Port, Region]]] = collections.defaultdict(list)
    for asked in reads.boxes:
        askers[box_key(asked[2])].append(asked)
    frequency, dtype = context.costs.frequency(tensor.graph), dtype_of(tensor)
    for group in askers.values():
        _, port, box = group[0]
        is_barred = any(not step.is_slice and is_qdq_edge(tensor, port.place.user) for step, port, _ in group)
        is_barred |= _is_inside_dynamic_quantization(tensor) and not all(
            step.is_slice for step, _, _ in group
        )
        is_barred |= _rank_while_cropping(box) > max(context.target.max_rank, len(box))
        cost = math.inf if is_barred else frequency * context.costs.of_crop(dtype, port.shape, box)
        choices.pay(cost, choices.any_of(_choice(step) for step, _, _ in group), unless=producer or NO)
        if producer:
            piece, inside = next(
                (c.box, b) for c in producer.cuts if (b := box_within(box, c.box, port.shape))
            )
            if not is_whole(inside, shape_of_box(piece)):
                cost = frequency * context.costs.of_crop(dtype, shape_of_box(piece), inside)
                choices.pay(math.inf if is_barred else cost, chosen=producer)


def _is_inside_dynamic_quantization(tensor: Node) -> bool:
    """A backend finds its kernel by seeing those steps together, so a slice crosses all of them or none."""
    return per_token(source_of(tensor) if is_getitem(tensor) else tensor) is not None


def _rank_while_cropping(box: Region) -> int:
    """Return the highest rank that cropping takes, which splits a merged axis into its factors."""
    return len(box) + max((len(part.factors) - 1 for part in box if isinstance(part, Grid)), default=0)


def explain(context: Context, demand: Demand, chosen: set[Step]) -> None:
    """Say, for each slice that stays where it is, why it goes no further."""
    for step in demand.steps:
        source = step.site.inputs[0].node if step.is_slice else None
        if source is None or step in chosen or context.costs.is_static(source):
            continue
        if source in demand.producers:
            reason = "moving it further would cost more than it saves"
        else:
            reason = demand.reasons.get(source, "it is an input")
        name = source.name if source.op == "placeholder" else label_of(source)
        context.journal.skipped(step.site.node, f"the slice stops after {name}: {reason}")
