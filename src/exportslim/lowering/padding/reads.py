"""Calls that read only some positions of a tensor: those that a mask leaves, or those that an index names."""

from dataclasses import dataclass

from torch.fx import Node

from exportslim.analysis.axes import Factor, counterparts
from exportslim.graph import sizes
from exportslim.graph.nodes import arguments, name_of, rank_of, shape_of
from exportslim.lowering.padding.masks import Masks
from exportslim.ops.families import MATMULS
from exportslim.ops.sites import Port, Site

_LARGEST_PICK = 1 / 4  # of an axis. A call that picks more leaves too little to skip.
# For each choice, its test and the outcome at which it takes each operand.
_CHOICES = {"where": ("condition", {"self": True, "other": False}), "masked_fill": ("mask", {"self": False})}


@dataclass(frozen=True)
class Gated:
    """A read at the positions along ``factor`` where the truth of some element of ``gate`` is ``when``."""

    gate: Node
    factor: Factor
    when: bool = True

    @property
    def sources(self) -> list[Node]:
        return [self.gate]


@dataclass(frozen=True)
class Picked:
    """A read of positions along ``factor`` of a call's first operand, by its bounds or by ``index``."""

    call: Node
    factor: Factor
    index: Node | None

    @property
    def sources(self) -> list[Node]:
        return [x for x in self.call.all_input_nodes if x is not self.call.args[0]]


def partial_read(site: Site, port: Port, factor: Factor, masks: Masks) -> Gated | Picked | None:
    """Return which positions of an operand a call reads, if that is known before the network runs."""
    read = _gated(site, port, factor, masks) or _picked(site, port, factor)
    return read if read and all(x in masks.early for x in read.sources) else None


def _gated(site: Site, port: Port, factor: Factor, masks: Masks) -> Gated | None:
    """Find a choice or a product by a mask. A factor of zero counts for nothing, as a hidden key does."""
    name = name_of(site.node)
    test, outcomes = _CHOICES.get(name, (None, {}))
    factors = ("self", "other") if name == "mul" else MATMULS.get(name, ())
    own = port.place.slot[0]
    for other, at in counterparts(site, port, factor, masks.length):
        inputs = masks.early.get(other.node)
        if other in site.inputs and inputs and inputs <= masks.inputs:
            if other.place.slot[0] == test and own in outcomes:
                return Gated(other.node, at, outcomes[str(own)])
            if other.place.slot[0] in factors and own in factors:
                return Gated(other.node, at)
    return None


def _picked(site: Site, port: Port, factor: Factor) -> Picked | None:
    name, args = name_of(site.node), arguments(site.node)
    if port.place.slot[0] != "self" or name not in ("select", "slice", "index_select", "gather", "index"):
        return None
    dim = len(args["indices"]) - 1 if name == "index" else args["dim"] % rank_of(port.node)
    index = args["indices"][-1] if name == "index" else None if name == "select" else args.get("index")
    share = sizes.hinted_numel(shape_of(site.node)) / sizes.hinted_numel(port.shape)
    return Picked(site.node, factor, index) if dim == factor.dim and share <= _LARGEST_PICK else None
