"""The operands of attention on the axes of its factors, and what its mask makes of the scores."""

import enum
import itertools

from torch.fx import Node

from exportslim.analysis.attention import Attention, Matrices, Step, groups_of
from exportslim.analysis.axes import operand_ports
from exportslim.graph import sizes
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import name_of, rank_of, shape_of, source_of
from exportslim.graph.sizes import Shape
from exportslim.graph.spans import Span
from exportslim.lowering.attention.narrowing import SharingBuilder, with_operands
from exportslim.ops.families import COPIES, PERMUTES, UPDATES, is_reshape, order_of

# Steps that can leave a score as it is or hide it, and those that leave a weight of zero zero.
_MASKING = COPIES | {"add", "sub", "mul", "div", "where", "masked_fill", "minimum", "maximum", "clamp"}
_WEIGHING = COPIES | {"mul", "div"}


class Origin(enum.Enum):
    STATE = "a tensor that is updated"
    INPUT = "an input"
    COMPUTED = "anything else"


def origin_of(editor: Editor, rows: Matrices) -> Origin:
    """Return where the rows of the keys or the values come from."""
    x, axis = rows.node, rank_of(rows.node) - (1 if rows.is_transposed else 2)
    while name_of(x) not in UPDATES and (source := _moved_from(x, axis)):
        x, axis = source
    if name_of(x) in UPDATES or lies_in_state(editor, x):
        return Origin.STATE
    if x.op != "placeholder" or editor.stored(x) is not None:
        return Origin.COMPUTED
    return Origin.STATE if editor.state_name(x) else Origin.INPUT


def _moved_from(x: Node, axis: int) -> tuple[Node, int] | None:
    """Return the first operand that has the axis, unless the call computes a product or a reduction."""
    if (found := operand_ports(x, axis)) is None:
        return (source_of(x), axis) if name_of(x) == "slice" else None
    site, axes = found
    return None if site.rule.summed else next(((port.node, dim) for port, dim in axes.items()), None)


def lies_in_state(editor: Editor, x: Node) -> bool:
    """Whether a tensor is a buffer or its update, in that very order."""
    while is_reshape(x):
        x = source_of(x)
    while name_of(x) in UPDATES:
        x = source_of(x)
    return x.op == "placeholder" and editor.state_name(x) is not None and editor.stored(x) is None


def before_transpose(builder: Builder, x: Matrices) -> Matrices:
    """Return the same matrices, from before the transpose that made them, if one did."""
    node = x.node
    while is_reshape(node) and sizes.same_shape(shape_of(source_of(node))[-2:], shape_of(node)[-2:]):
        node = source_of(node)
    if name_of(node) not in PERMUTES or order_of(node)[-1] == rank_of(node) - 1:
        return x
    *stack, rows, columns = order_of(node)
    swapped = builder.permute(source_of(node), [*stack, columns, rows])
    return Matrices(builder.reshape(swapped, Matrices(x.node, True).shape), not x.is_transposed)


def upright(builder: Builder, x: Matrices) -> Node:
    x = before_transpose(builder, x) if x.is_transposed else x
    return builder.transpose(x.node) if x.is_transposed else x.node


def on_factors(builder: Builder, x: Node, leading: Shape, factors: Shape, trailing: int = 1) -> Node:
    """Return an operand with the factors in place of the ``leading`` axes, along which it may broadcast."""
    shape = [1] * (len(leading) + trailing - rank_of(x)) + shape_of(x)
    split = [1] * len(factors)
    if not all(map(sizes.is_one, shape[:-trailing])):
        for size, group in zip(shape, groups_of(leading, factors), strict=False):
            split[group.start : group.stop] = [1 if sizes.is_one(size) else factors[dim] for dim in group]
    return builder.reshape(x, [*split, *shape[-trailing:]])


def others_of(
    builder: SharingBuilder, attention: Attention, step: Step, box: dict[int, Span]
) -> dict[Node, Node]:
    """Return the step's other operands on the factors, each narrowed where it has an axis of the box."""
    parts = {}
    for x in step.others:
        parts[x] = x
        if step.result.is_transposed and rank_of(x):
            parts[x] = upright(builder, Matrices(builder.reshape(x, [1, *shape_of(x)]), True))
            parts[x] = builder.reshape(parts[x], shape_of(parts[x])[-rank_of(step.node) :])
        parts[x] = on_factors(builder, parts[x], step.result.shape[:-1], attention.factors)
        for axis, span in box.items():
            if not sizes.is_one(shape_of(parts[x])[axis]):
                parts[x] = builder.narrowed(parts[x], axis, span)
    return parts


def masking_steps(attention: Attention) -> list[Step] | str:
    """Return the steps from the first that may hide a key, or why no key can be left out."""

    def hides_nothing(step: Step) -> bool:
        """Such as a scale or a cap. A step that adds to a whole row, or fills it, may hide that row."""
        name, back = name_of(step.node), 2 if step.result.is_transposed else 1
        if name in ("where", "masked_fill"):
            return False
        if name in ("mul", "div"):
            return all(rank_of(x) < back or sizes.is_one(shape_of(x)[-back]) for x in step.others)
        return all(sizes.is_one(sizes.product(shape_of(x))) for x in step.others)

    steps = list(itertools.dropwhile(hides_nothing, attention.before))
    if not steps:
        return "it has no mask"
    for step, allowed in [*((x, _MASKING) for x in steps), *((x, _WEIGHING) for x in attention.after)]:
        is_divisor = name_of(step.node) == "div" and step.scores is not source_of(step.node)
        if name_of(step.node) not in allowed or is_divisor:
            return f"{name_of(step.node)} may give weight to a key that the mask hides"
    return steps


def bias_of(builder: SharingBuilder, attention: Attention, steps: list[Step], box: dict[int, Span]) -> Node:
    """Return what the steps make of scores of zero, in a box of the rows."""
    bias = builder.reshape(builder.scalar(0, like=steps[0].scores), [1] * (len(attention.factors) + 1))
    for step in steps:
        bias = with_operands(
            builder, step.node, {step.scores: bias, **others_of(builder, attention, step, box)}
        )
    return bias
