"""Following one axis through a call, position for position, as the call's axis rule says."""

from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass

from torch.fx import Node

from exportslim.graph import sizes
from exportslim.graph.nodes import is_tensor
from exportslim.graph.sizes import Size
from exportslim.ops import effects, rule_of
from exportslim.ops.families import is_reshape
from exportslim.ops.rule import Label
from exportslim.ops.sites import Port, Site, site_of


@dataclass(frozen=True, eq=False)
class Factor:
    """An axis, or one of several that a reshape merged. A step along it is ``stride`` along ``dim``."""

    dim: int
    stride: Size = 1

    @property
    def key(self) -> Hashable:
        return self.dim, sizes.key(self.stride)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Factor) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


def site_with_rule(node: Node) -> Site | None:
    """Return the call as a site, if it has a rule and each of its results is a function of its operands."""
    is_plain = node.op == "call_function" and effects.is_pure(node) and not effects.binds_a_symbol(node)
    return site_of(node, rule) if is_plain and (rule := rule_of(node)) else None


def mixes_positions(site: Site, label: Label, except_for: Collection[Label] = ()) -> bool:
    """Return whether a position along an axis depends on others, or on where it lies."""
    rule = site.rule
    is_special = label in rule.whole or label in rule.windows or label in rule.counts.values()
    return label is None or (is_special and label not in except_for)


def counterparts(site: Site, port: Port, factor: Factor, length: Size) -> Iterator[tuple[Port, Factor]]:
    """Yield the factor of each other tensor of a call that is the same axis. One that broadcasts has none."""
    label = port.own_labels[factor.dim]
    for other in (*site.inputs, *site.outputs) if label is not None else ():
        if other is port:
            continue
        if is_reshape(site.node):
            stride = sizes.product([factor.stride, *port.shape[factor.dim + 1 :]])
            yield from ((other, found) for found in _factor_at(other.shape, stride, length))
        else:
            dims = (dim for dim in other.dims(label) if not sizes.is_one(other.shape[dim]))
            yield from ((other, Factor(dim, factor.stride)) for dim in dims)


def operand_ports(node: Node, axis: int) -> tuple[Site, dict[Port, int]] | None:
    """Return a call, and the axis of each operand that is this axis of its result.

    None means that the call mixes the positions along it, moves them, or merges the axis with another.
    """
    if not is_tensor(node) or (site := site_with_rule(node)) is None:
        return None
    (result,), length = site.outputs, site.outputs[0].shape[axis]
    if mixes_positions(site, result.own_labels[axis]):
        return None
    found = dict(counterparts(site, result, Factor(axis), length))
    if is_reshape(node) and not any(sizes.same(x.shape[at.dim], length) for x, at in found.items()):
        return None
    return site, {port: factor.dim for port, factor in found.items()}


def operand_axes(node: Node, axis: int) -> dict[Node, int] | None:
    """Return what ``operand_ports`` does, by node. It is None too if a node is read along two axes."""
    if (found := operand_ports(node, axis)) is None:
        return None
    site, ports = found
    axes = {port.node: dim for port, dim in ports.items()}
    return axes if all(ports.get(port) == axes.get(port.node) for port in site.inputs) else None


def _factor_at(shape: sizes.Shape, stride: Size, length: Size) -> Iterator[Factor]:
    """Yield the factor of a contiguous tensor that has this stride and length, if one axis holds it whole."""
    for dim, size in enumerate(shape):
        inner = sizes.quotient(stride, sizes.product(shape[dim + 1 :]))
        if inner is not None and sizes.quotient(size, inner * length) is not None:
            yield Factor(dim, inner)
            return
