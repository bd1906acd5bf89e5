"""The attentions whose keys an input can hide, and what is known before the network runs."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from torch.fx import Node

from exportslim.analysis.attention import Attention, Step, attention_around
from exportslim.analysis.ranges import Ranges
from exportslim.graph import sizes
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import arguments, is_tensor, name_of, operator_of, rank_of, shape_of
from exportslim.graph.sizes import Size
from exportslim.lowering.attention.bounds import HIDDEN
from exportslim.lowering.attention.operands import Origin, masking_steps, origin_of
from exportslim.lowering.sizes.bounds import planned_size
from exportslim.ops import effects
from exportslim.ops.qdq import is_conversion
from exportslim.ops.work import Kind, work_of

_FEWEST_POSITIONS = 16

# For each node that needs no product, the inputs of the call on whose values it depends.
Early: TypeAlias = dict[Node, frozenset[Node]]


@dataclass(frozen=True)
class Masks:
    """The masked attentions over one length.

    Attributes:
        steps: For each attention's softmax, the steps that apply its mask.
        inputs: The inputs of the call that the masks are made from.
    """

    length: Size
    attentions: list[Attention]
    steps: dict[Node, list[Step]]
    inputs: frozenset[Node]
    early: Early

    @property
    def tensors(self) -> list[Node]:
        applied = [x for steps in self.steps.values() for step in steps for x in step.others]
        return [*applied, *filter(None, map(self.silencer_of, self.attentions))]

    def silencer_of(self, attention: Attention) -> Node | None:
        """Return the divisor of attention's result, if it has one a row. An infinite one makes a row zero."""
        mix = attention.mix.node
        if attention.mix.is_transposed or [name_of(user) for user in mix.users] != ["div"]:
            return None
        args = arguments(quotient := next(iter(mix.users)))
        if (
            args["self"] is not mix
            or args.get("rounding_mode")
            or (divisor := args["other"]) not in self.early
        ):
            return None
        is_by_row = is_tensor(divisor) and rank_of(divisor) and sizes.is_one(shape_of(divisor)[-1])
        return divisor if is_by_row and sizes.same_shape(shape_of(quotient), shape_of(mix)) else None

    @staticmethod
    def of(editor: Editor) -> Iterator["Masks"]:
        early, ranges = _early_nodes(editor), Ranges(editor)
        by_length: dict[Hashable, list[tuple[Attention, list[Step]]]] = defaultdict(list)
        for attention in filter(None, map(attention_around, editor.module.graph.nodes)):
            steps = masking_steps(attention)
            if isinstance(steps, list) and _may_hide_padding(steps, early, ranges):
                is_long = (planned_size(attention.length) or 0) >= _FEWEST_POSITIONS
                # Keys from a cache or an input are for bounded attention, which need not gather them.
                if is_long and origin_of(editor, attention.values) is Origin.COMPUTED:
                    by_length[sizes.key(attention.length)].append((attention, steps))
        for found in by_length.values():
            inputs = frozenset[Node]().union(
                *(early[x] for _, steps in found for s in steps for x in s.others)
            )
            by_softmax = {attention.softmax: steps for attention, steps in found}
            yield Masks(found[0][0].length, [attention for attention, _ in found], by_softmax, inputs, early)


def _early_nodes(editor: Editor) -> Early:
    early: Early = {}
    for node in editor.module.graph.nodes:
        if node.op == "placeholder":
            early[node] = frozenset([] if editor.state_name(node) else [node])
        elif all(x in early for x in node.all_input_nodes) and _is_light(node):
            sources = () if name_of(node) == "sym_size" else node.all_input_nodes
            early[node] = frozenset[Node]().union(*map(early.__getitem__, sources))
    return early


def _is_light(node: Node) -> bool:
    if node.op != "call_function" or not (effects.is_pure(node) or is_conversion(node)):
        return False
    work = work_of(node) if operator_of(node) else None
    return not effects.binds_a_symbol(node) and (work is None or work.kind is not Kind.CONTRACTION)


def _may_hide_padding(steps: list[Step], early: Early, ranges: Ranges) -> bool:
    """Return whether the mask is known before the network runs, and an input decides on it key by key."""
    others = [(step, x) for step in steps for x in step.others]
    if not all(x in early for _, x in others):
        return False

    def hides_by_key(step: Step, x: Node) -> bool:
        back = 2 if step.result.is_transposed else 1
        if not early[x] or rank_of(x) < back or sizes.is_one(shape_of(x)[-back]):
            return False
        interval = ranges.interval(x) if name_of(step.node) in ("add", "sub") else None
        return interval is None or max(map(abs, interval)) >= -HIDDEN

    return any(hides_by_key(step, x) for step, x in others)
