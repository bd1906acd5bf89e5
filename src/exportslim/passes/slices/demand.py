"""Which boxes of each tensor are read, if every site computes no more than is asked of it."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch.fx import Node

from exportslim.driver.context import Context
from exportslim.graph import sizes
from exportslim.graph.journal import label_of
from exportslim.graph.nodes import arguments, name_of
from exportslim.graph.sizes import Shape
from exportslim.graph.spans import Box, Grid, Region, Span, box_hull, box_within, is_whole, volume, whole
from exportslim.ops.cutting import Cut, cut
from exportslim.ops.families import SLICES, SPLITS, slice_of
from exportslim.ops.rule import Label
from exportslim.ops.sites import Port, Site
from exportslim.ops.windows import per_axis

_MOST_BOXES = 4  # one box would turn "first and last row" into everything


@dataclass(eq=False)
class Step:
    """A site that can be computed in pieces."""

    site: Site
    cuts: list[Cut]
    own_box: Box | None = None  # of a slice, which only passes boxes on
    is_origin: bool = False  # a slice that is read in full: demand starts here

    @property
    def is_slice(self) -> bool:
        return self.own_box is not None


@dataclass
class Reads:
    """All that is asked of one tensor."""

    boxes: list[tuple[Step, Port, Region]] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)  # also those that would need none of it
    read_whole_by: Site | None = None


class Demand:
    """Covers either the computations on constants, or all the others."""

    def __init__(self, context: Context, of_constants: bool = False):
        self.context, self._of_constants = context, of_constants
        self.reads: dict[Node, Reads] = collections.defaultdict(Reads)
        self.producers: dict[Node, Step] = {}
        self.reasons: dict[Node, str] = {}  # why a tensor that is partly read is computed whole
        sites = [part for site in context.sites(opens_per_token=True) for part in _parts(context, site)]
        for site, _ in sites:
            if site.is_carry:  # it also reads from sites that come after it
                self._read_whole(site)
        self.steps = [step for site, box in reversed(sites) if (step := self._visit(site, box))][::-1]

    def _visit(self, site: Site, own_box: Box | None) -> Step | None:
        self.context.editor.focus = site.node
        if self._of_constants and (site.boundary or not self._is_static(site)):
            self._read_whole(site)
            return None
        asked = [box for port in site.outputs for _, _, box in self.reads[port.node].boxes]
        outcome = self._obstacle(site) or self._cuts(site, asked, own_box) if asked else "nothing reads it"
        if isinstance(outcome, list):
            step = Step(site, outcome, own_box)
        elif own_box is not None:
            step = Step(site, [Cut(whole(site.outputs[0].shape), [own_box], {}, {})], own_box, is_origin=True)
        else:
            self.reasons.update({port.node: outcome for port in site.outputs} if asked else {})
            self._read_whole(site)
            return None
        if not step.is_origin:
            self.producers.update({port.node: step for port in site.outputs})
        for index, port in enumerate(site.inputs):
            reads = self.reads[port.node]
            reads.steps.append(step)
            for box in (box for piece in step.cuts if (box := piece.operands[index]) is not None):
                if is_whole(box, port.shape):
                    reads.read_whole_by = site
                else:
                    reads.boxes.append((step, port, box))
        return step

    def _is_static(self, site: Site) -> bool:
        return bool(site.outputs) and self.context.costs.is_static(site.outputs[0].node)

    def _read_whole(self, site: Site) -> None:
        for port in site.inputs:
            self.reads[port.node].read_whole_by = site

    def _obstacle(self, site: Site) -> str | None:
        readers = (self.reads[port.node].read_whole_by for port in site.outputs)
        if reader := next(filter(None, readers), None):
            return f"{label_of(reader.node)} needs all of it"
        if site.is_carry:
            return "it is carried from trip to trip"
        if site.boundary and not all(sizes.is_static(*port.shape) for port in site.outputs):
            return "a dynamic shape crosses the boundary of a body there"
        if len({(port.labels, tuple(map(sizes.key, port.shape))) for port in site.outputs}) > 1:
            return "its results differ in shape"
        if not self._of_constants and self._is_static(site):
            return "it is a constant"
        return site.obstacle

    def _cuts(self, site: Site, asked: list[Region], own_box: Box | None) -> list[Cut] | str:
        shape = site.outputs[0].shape
        if own_box is not None:
            found = [_through_slice(site, own_box, box) for box in merged(asked, shape)]
            cuts = [piece for piece in found if piece] if all(found) else []
        elif site.boundary:
            cuts = [cut(site, merged(asked, shape, most=1)[0])]
        else:
            keep, stride = set(self._kept_whole(site)), self._longest_strides(site)
            widened = [cut(site, box, keep, stride).box for box in merged(asked, shape)]
            cuts = [cut(site, box, keep, stride) for box in merged(widened, shape)]
        served = all(any(box_within(box, piece.box, shape) for piece in cuts) for box in asked)
        if served and sum(volume(piece.box) for piece in cuts) < sizes.hinted_numel(shape):
            return cuts
        if sum(map(volume, merged(asked, shape))) >= sizes.hinted_numel(shape):
            return "all of it is read, in parts"
        return f"{label_of(site.node)} needs the whole of that axis"

    def _longest_strides(self, site: Site) -> list[int]:
        """Return the longest stride that the target takes on each spatial axis."""
        target, rank = self.context.target, len(site.rule.lists.get("stride", ()))
        kernel = arguments(site.node).get("kernel_size") if rank else None
        if kernel is None or target.pools_may_skip:
            return [target.max_stride] * rank
        return [min(size, target.max_stride) for size in per_axis(kernel, rank)]

    def _kept_whole(self, site: Site) -> Iterator[Label]:
        """Yield the axes of a weight that cannot fold. Slicing it takes its layer out of a delegate."""
        context, kernel = self.context, site.rule.windows  # a window slices the input alone
        for port in site.inputs if site.rule.summed or "weight" in arguments(site.node) else ():
            if context.costs.is_weight(port.node):
                if not context.has_room_to_change(port.node):
                    yield from (label for label in port.own_labels if label not in kernel)
            elif port.place.slot[0] == "weight":
                yield from (label for label in port.own_labels if label not in kernel)


def _parts(context: Context, site: Site) -> list[tuple[Site, Box | None]]:
    """Return a slice with its box, each part of a split as a slice, and any other site as it is."""
    if site.obstacle or site.boundary or name_of(site.node) not in SLICES | SPLITS:
        return [(site, None)]
    boxes = [found[1] for port in site.outputs if (found := slice_of(port.node))]
    if len(boxes) < len(site.outputs) or not boxes:
        return [(site, None)]
    symbols = context.editor.symbols(site.node.graph)
    if not all(symbols.knows(span.start) for box in boxes for span in box):
        return [(site, None)]  # A start that data decides may not be known yet where its tensor is computed.
    return [
        (Site(port.node, site.inputs[:1], [port]), box) for port, box in zip(site.outputs, boxes, strict=True)
    ]


def _through_slice(site: Site, own: Box, box: Region) -> Cut | None:
    spans, shape = list(box), site.inputs[0].shape
    if len(spans) < len(own):  # a select drops its axis
        dropped = next(d for d in range(len(own)) if _is_dropped(own, site.outputs[0].shape, d))
        spans.insert(dropped, Span(0, 1))
    composed: list[Span | Grid] = []
    for outer, inner, extent in zip(own, spans, shape, strict=True):
        if inner.covers(outer.count) or outer.covers(extent):
            composed.append(outer if inner.covers(outer.count) else inner)
        elif isinstance(inner, Span) and (span := outer.then(inner)).is_linear:
            composed.append(span)
        else:
            return None
    return Cut(box, [tuple(composed)], {}, {})


def _is_dropped(own: Box, shape: Shape, dim: int) -> bool:
    rest = [span.count for span in own[:dim] + own[dim + 1 :]]
    return sizes.is_one(own[dim].count) and sizes.same_shape(rest, shape)


def merged(boxes: Sequence[Region], shape: Shape, most: int = _MOST_BOXES) -> list[Region]:
    """Return a few boxes that hold all of these. Two become one wherever that computes no more."""

    def waste(pair: tuple[int, int]) -> int:
        a, b = (kept[index] for index in pair)
        return volume(box_hull(a, b, shape)) - volume(a) - volume(b)

    kept: list[Region] = []
    for box in boxes:
        kept.append(box)
        while len(kept) > 1:
            first, second = pair = min(itertools.combinations(range(len(kept)), 2), key=waste)
            if waste(pair) > 0 and len(kept) <= most:
                break
            kept[first] = box_hull(kept[first], kept.pop(second), shape)
    return kept
