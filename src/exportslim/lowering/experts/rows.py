"""Rebuilding on other rows the calls that treat each row by itself."""

from collections.abc import Callable

from torch.fx import Node

from exportslim.analysis.axes import Factor, counterparts, mixes_positions, site_with_rule
from exportslim.graph import sizes
from exportslim.graph.builder import Builder
from exportslim.graph.nodes import is_getitem, source_of
from exportslim.graph.sizes import Size
from exportslim.ops.families import is_reshape
from exportslim.ops.quantized import per_token
from exportslim.ops.sites import Port, Site, site_of


class OtherRows:
    """Gives tensors with ``count`` other rows. An operand that has no such axis is read as it is.

    Args:
        may_rebuild: Whether the call that gives a tensor may be run again.
        fetch: Returns the other rows, along an axis, of a tensor that is not rebuilt.
    """

    def __init__(
        self,
        builder: Builder,
        count: Size,
        may_rebuild: Callable[[Node], bool],
        fetch: Callable[[Node, int], Node],
    ):
        self._builder, self._count, self._may_rebuild, self._fetch = builder, count, may_rebuild, fetch
        self._made: dict[tuple[Node, int], Node] = {}

    def of(self, x: Node, axis: int = 0) -> Node:
        if (x, axis) not in self._made:
            if self._may_rebuild(x) and (found := _axes_of_rows(x, axis)):
                self._rebuild(*found)
            else:
                self._made[x, axis] = self._fetch(x, axis)
        return self._made[x, axis]

    def _rebuild(self, site: Site, axes: dict[Port, int]) -> None:
        operands = [self.of(port.node, axes[port]) if port in axes else port.node for port in site.inputs]
        shapes = [[*x.shape[: axes[x]], self._count, *x.shape[axes[x] + 1 :]] for x in site.outputs]
        for port, result in zip(site.outputs, site.rebuild(self._builder, operands, {}, shapes), strict=True):
            self._made[port.node, axes[port]] = result


def _axes_of_rows(x: Node, axis: int) -> tuple[Site, dict[Port, int]] | None:
    """Return the call that gives ``x`` and where its tensors have this axis, unless it mixes the rows."""
    call = source_of(x) if is_getitem(x) else x
    site = site_of(call, rule) if (rule := per_token(call)) else site_with_rule(call)
    if site is None:
        return None
    (own,) = (port for port in site.outputs if port.node is x)
    if mixes_positions(site, own.own_labels[axis]):
        return None
    found = [(own, Factor(axis)), *counterparts(site, own, Factor(axis), own.shape[axis])]
    axes = {port: factor.dim for port, factor in found if sizes.same(port.shape[factor.dim], own.shape[axis])}
    needed = [*site.outputs, *site.inputs[:1]] if is_reshape(call) else site.outputs
    return (site, axes) if len(axes) == len(found) and all(port in axes for port in needed) else None
