"""Make space to depth one permute, or take it into the convolution that reads it, whichever costs less.

    conv(cat([x[..., i::2, j::2] for each i and j], 1), w)    ->    conv(x, interleaved(w), stride=2)

Every phase must be there exactly once. A missing one would need a zero weight, and zero times
infinity is not zero.
"""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from exportslim.analysis.index_maps import Factor, IndexMap, chain_ending_at, is_mapped, map_of
from exportslim.driver.context import Context
from exportslim.driver.movement import plan_movement
from exportslim.graph import sizes
from exportslim.graph.nodes import arguments, dtype_of, name_of, rank_of, shape_of, source_of
from exportslim.graph.spans import Box, Span, whole
from exportslim.ops.families import CATS, CONVOLUTIONS, slice_of
from exportslim.ops.qdq import feeds_qdq_pattern, is_qdq_edge
from exportslim.ops.windows import per_axis
from exportslim.ops.work import work_of


@dataclass
class _Phases:
    """A cat of all the strided slices of one tensor."""

    source: Node
    dim: int  # of the cat
    steps: list[int]
    starts: list[tuple[int, ...]]  # of each operand


@dataclass
class _Stacking:
    """A tensor whose channels are the phases of another's."""

    source: Node
    steps: list[int]  # of the spatial axes
    order: list[int]  # for each channel, its place among (source channel, *phase)
    nodes: list[Node]  # that do the stacking


def fold_space_to_depth(context: Context) -> None:
    for node in context.candidates(lambda node: name_of(node) in CATS):
        if not feeds_qdq_pattern(node) and (phases := _phases_of(context, node)):
            _into_permute(context, node, phases)
    for node in context.candidates(lambda node: name_of(node) in CONVOLUTIONS):
        x = arguments(node)["input"]
        if context.is_free(x) and len(x.users) == 1 and (stacking := _stacking_of(context, x)):
            if obstacle := _obstacle(context, node, stacking):
                context.journal.skipped(x, f"space to depth stays out of the convolution: {obstacle}")
            else:
                _into_convolution(context, node, stacking)


# ---- recognising


def _phases_of(context: Context, cat: Node) -> _Phases | None:
    parts = [_sliced_from(context, part) for part in arguments(cat)["tensors"]]
    source, first = parts[0]
    steps, shape = [span.step for span in first], shape_of(source)
    if len(parts) < 2 or math.prod(steps) != len(parts) or dtype_of(source) != dtype_of(cat):
        return None
    for tensor, box in parts:
        if tensor is not source or [span.step for span in box] != steps:
            return None
        if not all(map(_is_phase, box, shape)):
            return None
    starts = [tuple(span.start for span in box) for _, box in parts]
    dim = arguments(cat)["dim"] % len(shape)
    return _Phases(source, dim, steps, starts) if len(set(starts)) == len(starts) else None


def _is_phase(span: Span, extent: sizes.Size) -> bool:
    return sizes.is_static(span.start) and sizes.same(span.count * span.step, extent)


def _sliced_from(context: Context, x: Node) -> tuple[Node, Box]:
    """Return the tensor above a run of slices, each on an axis of its own."""
    box = whole(shape_of(x))
    while name_of(x) == "slice" and context.is_free(x) and (found := slice_of(x)):
        (above, outer), dim = found, arguments(x)["dim"] % len(box)
        if outer[dim].step == 1 or not box[dim].covers(shape_of(x)[dim]) or is_qdq_edge(above, x):
            break
        x, box = above, (*box[:dim], outer[dim], *box[dim + 1 :])
    return x, box


def _stacking_of(context: Context, x: Node) -> _Stacking | None:
    shape = shape_of(x)
    if len(shape) < 3 or not sizes.is_static(shape[1]) or sizes.is_empty(shape):
        return None
    if name_of(x) == "pixel_unshuffle" and len(shape) == 4:
        return _Stacking(source_of(x), [arguments(x)["downscale_factor"]] * 2, list(range(shape[1])), [x])
    if is_mapped(x):
        return _stacking_of_chain(chain_ending_at(x, lambda node: is_mapped(node) and context.is_free(node)))
    phases = _phases_of(context, x) if name_of(x) in CATS else None
    if phases is None or phases.dim != 1 or phases.steps[:2] != [1, 1]:
        return None
    places = torch.arange(shape[1]).reshape(-1, *phases.steps[2:])
    corners: list[Any] = [(slice(None), *start[2:]) for start in phases.starts]
    order = [place for corner in corners for place in places[corner].tolist()]
    return _Stacking(phases.source, phases.steps[2:], order, [x, *x.all_input_nodes])


def _stacking_of_chain(chain: list[Node]) -> _Stacking | None:
    source, shape, moves = source_of(chain[0]), shape_of(chain[-1]), map_of(chain)
    before = shape_of(source)
    if moves is None or moves.repeats or len(before) != len(shape) or not sizes.is_static(*before[1:]):
        return None
    steps: list[Any] = [sizes.quotient(old, new) for old, new in zip(before[2:], shape[2:], strict=True)]
    axes = moves.by_axis(shape)
    if axes is None or None in steps or max(steps) == 1 or not sizes.same(before[0], shape[0]):
        return None
    # Where each element of one sample comes from, against where space to depth would take it from.
    sample = torch.arange(math.prod(before[1:]))
    factors = [factor for axis in axes[1:] for factor in axis]
    if any((extent - 1) * stride >= len(sample) for extent, stride in factors) or len(axes[0]) > 1:
        return None
    taken = sample.as_strided([f.extent for f in factors], [f.stride for f in factors]).reshape(shape[1], -1)
    split = sample.reshape(before[1], *itertools.chain(*zip(shape[2:], steps, strict=True)))
    planes = split.permute(0, *range(2, split.dim(), 2), *range(1, split.dim(), 2)).reshape(shape[1], -1)
    places = {first: place for place, first in enumerate(planes[:, 0].tolist())}
    order = [places.get(first, 0) for first in taken[:, 0].tolist()]
    return _Stacking(source, steps, order, chain) if torch.equal(planes[order], taken) else None


# ---- rewriting


def _obstacle(context: Context, convolution: Node, stacking: _Stacking) -> str | None:
    args, rank = arguments(convolution), len(stacking.steps)
    if rank_of(args["weight"]) != rank + 2 or args.get("transposed") or isinstance(args["padding"], str):
        return "it is transposed, unbatched or padded by name"
    if args["groups"] != 1 or set(per_axis(args["dilation"], rank)) != {1}:
        return "it is grouped or dilated"
    if context.editor.constant(args["weight"]) is None or not context.has_room_to_change(args["weight"]):
        return "its weight cannot be rewritten"
    if max(_scaled(args["stride"], stacking.steps)) > context.target.max_stride:
        return "the stride would be too long for the target"
    work, costs = work_of(convolution), context.costs
    assert work
    extra = costs.of_work(replace(work, taps=work.taps * math.prod(stacking.steps))) - costs.of_work(work)
    if extra >= sum(map(costs.of, stacking.nodes)):
        return "the wider kernel would cost more than it saves"
    return None


def _scaled(amounts: object, steps: list[int]) -> list[int]:
    return [amount * step for amount, step in zip(per_axis(amounts, len(steps)), steps, strict=True)]


def _into_convolution(context: Context, convolution: Node, stacking: _Stacking) -> None:
    args, steps, builder = arguments(convolution), stacking.steps, context.builder(convolution)
    weight = context.editor.constant(args["weight"])
    assert weight is not None
    (filters, _, *kernel), rank = weight.shape, len(steps)
    weight = weight.detach()[:, torch.tensor(stacking.order).argsort()].reshape(filters, -1, *steps, *kernel)
    weight = weight.permute(0, 1, *(dim for axis in range(2, 2 + rank) for dim in (axis + rank, axis)))
    weight = weight.reshape(filters, -1, *_scaled(kernel, steps))
    changes = {name: _scaled(args[name], steps) for name in ("stride", "padding")}
    operands = {"input": stacking.source, "weight": builder.constant(weight, like=args["weight"])}
    wider = builder.rebuild(convolution, operands | changes)
    context.replace(convolution, wider, "took space to depth into a convolution")


def _into_permute(context: Context, cat: Node, phases: _Phases) -> None:
    shape, steps = shape_of(phases.source), phases.steps
    units = [sizes.product(shape[dim + 1 :]) for dim in range(len(shape))]
    for nesting in itertools.permutations(dim for dim, step in enumerate(steps) if step > 1):
        counted = [[start[dim] for dim in nesting] for start in phases.starts]
        if counted != sorted(counted):
            continue
        factors = [
            Factor(size // step, unit * step) for size, step, unit in zip(shape, steps, units, strict=True)
        ]
        factors[phases.dim : phases.dim] = [Factor(steps[dim], units[dim]) for dim in nesting]
        if movement := plan_movement(context, IndexMap.of(factors), shape, shape_of(cat), dtype_of(cat)):
            builder = context.builder(cat)
            permuted = movement.build(builder, phases.source)
            context.replace_if_cheaper({cat: permuted}, builder.created, "made strided slices one permute")
        return
