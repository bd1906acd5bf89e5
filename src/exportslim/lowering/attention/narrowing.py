"""Computing one span of a tensor, and no more of what it is made from.

The pass ``slices`` does that for bounds that are known at export, by the same rules. Here they may be known
only in the call.
"""

from collections.abc import Mapping
from typing import Any

from torch.fx import Node, map_arg
from torch.fx.node import map_aggregate

from exportslim.analysis.axes import operand_ports
from exportslim.graph import sizes
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import arguments, is_tensor, name_of, rank_of, shape_of, source_of
from exportslim.graph.sizes import Shape, is_static, same_shape
from exportslim.graph.spans import Span
from exportslim.lowering.sizes.windows import sliced
from exportslim.ops.elementwise import is_pointwise
from exportslim.ops.families import SLICES, UPDATES, is_reshape
from exportslim.ops.sites import Port, Site


class SharingBuilder(Builder):
    """Emits each call once.

    Args:
        hoists: Whether a call goes just after its last operand, where any later reader can share it.
    """

    def __init__(self, editor: Editor, before: Node, hoists: bool = False):
        super().__init__(editor, before)
        self._hoists = hoists
        self._calls: dict[tuple[Any, str], Node] = {}
        self._spans: dict[tuple[Node, int, Any], Node] = {}

    def _emit(self, target: Any, args: tuple, kwargs: dict[str, Any], meta: dict[str, Any]) -> Node:
        args, kwargs = map_aggregate((args, kwargs), self.size)
        key = target, repr((args, kwargs))
        if key not in self._calls:
            if self._hoists:
                operands = [self.editor.module.graph.find_nodes(op="placeholder")[-1]]
                map_arg((args, kwargs), operands.append)
                self.before = max(operands).next
            self._calls[key] = super()._emit(target, args, kwargs, meta)
        return self._calls[key]

    def reshape(self, x: Node, shape: Shape) -> Node:
        """A delegate may infer only one size of a reshape, so one with more goes before the arithmetic."""
        while is_reshape(x) and not same_shape(shape_of(x), shape):
            x = source_of(x)
        if (
            sum(not is_static(size) for size in shape) > 1
            and not same_shape(shape_of(x), shape)
            and is_pointwise(x)
        ):
            tensors = list(filter(is_tensor, x.all_input_nodes))
            if all(same_shape(shape_of(y), shape_of(x)) or not rank_of(y) for y in tensors):
                return with_operands(self, x, {y: self.reshape(y, shape) for y in tensors if rank_of(y)})
        return super().reshape(x, shape)

    def narrowed(self, x: Node, axis: int, span: Span) -> Node:
        """Return a span of ``x``, cut from the earliest tensors that have the axis."""
        if span.covers(shape_of(x)[axis]):
            return x
        if (key := (x, axis, span.key)) not in self._spans:
            self._spans[key] = self._narrowed(x, axis, span)
        return self._spans[key]

    def _narrowed(self, x: Node, axis: int, span: Span) -> Node:
        constant = self.editor.constant(x)
        if constant is not None and is_static(span.start, span.count):
            return self.constant(constant.narrow(axis, span.start, span.count))
        found = operand_ports(x, axis)
        if found is None or not _is_cheaper_in_part(*found):
            return sliced(self, x, axis, span)
        site, axes = found
        parts = [
            self.narrowed(port.node, axes[port], span) if port in axes else port.node for port in site.inputs
        ]
        shape = shape_of(x)
        shape[axis] = span.count
        return site.rebuild(self, parts, {}, [shape])[0]


def _is_cheaper_in_part(site: Site, axes: Mapping[Port, int]) -> bool:
    """Return False for a product, a reduction, an update of state and a lookup in a larger table."""
    if site.rule.summed or name_of(site.node) in UPDATES:
        return False
    elements = sizes.hinted_numel(shape_of(site.node))
    return name_of(site.node) in SLICES or all(sizes.hinted_numel(port.shape) <= elements for port in axes)


def with_operands(builder: Builder, node: Node, operands: dict[Node, Node]) -> Node:
    """Return the same call with other tensors in place of some."""
    given = arguments(node).items()
    return builder.rebuild(
        node, {name: operands[x] for name, x in given if isinstance(x, Node) and x in operands}
    )
