"""Quantize before a tensor branches into slices and permutes, and dequantize after.

    q(x[:6]), q(x[6:])        ->    q(x)[:6], q(x)[6:]        where both have the same parameters
    dq(x)[:6], dq(x)[6:]      ->    dq(x[:6]), dq(x[6:])

The movement then writes integers in place of floats. A branch with other parameters stays in floats, since
codes that are rounded twice would differ.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

from torch.fx import Node

from exportslim.analysis.identity import key_of
from exportslim.analysis.index_maps import only_moves
from exportslim.driver.context import Context
from exportslim.graph.builder import Builder
from exportslim.graph.nodes import name_of, source_of
from exportslim.ops.families import is_reshape
from exportslim.ops.qdq import is_dequantize, is_fused_conversion, is_qdq_edge, is_quantize, parameters_of
from exportslim.passes.requantization import moved_tensor, repeat_move


def move_conversions(context: Context) -> None:
    for tensor in list(context.editor.nodes()):
        for quantizes in _quantizes_below(context, tensor):
            _quantize_first(context, tensor, quantizes)
    for dequantize in context.candidates(lambda node: is_dequantize(node) and _has_fixed_scale(node)):
        if not context.costs.is_weight(dequantize) and not is_fused_conversion(dequantize):
            _dequantize_last(context, dequantize)


def _has_fixed_scale(conversion: Node) -> bool:
    return "per_tensor" in name_of(conversion) and len(conversion.all_input_nodes) == 1


def _moves_of(context: Context, tensor: Node) -> Iterator[Node]:
    """Yield the calls that only move a tensor's elements, each before those that read it."""
    for user in tensor.users:
        for move in [user] if only_moves(user) else filter(only_moves, user.users):
            if moved_tensor(move) is tensor and context.is_free(move):
                yield move
                yield from _moves_of(context, move)


def _quantizes_below(context: Context, tensor: Node) -> list[list[Node]]:
    """Return the quantizes of a tensor's moved forms, in groups that have equal parameters."""
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    if tensor not in context.editor.erased and not is_dequantize(tensor):
        for user in (user for move in _moves_of(context, tensor) for user in move.users):
            if is_quantize(user) and _has_fixed_scale(user) and context.is_free(user):
                groups[user.target, key_of(parameters_of(user))].append(user)
    return list(groups.values())


def _quantize_first(context: Context, tensor: Node, quantizes: Sequence[Node]) -> None:
    builder = context.builder(min(tensor.users), quantizes[0])
    codes = {tensor: builder.rebuild(quantizes[0], {"input": tensor})}
    if is_qdq_edge(tensor, codes[tensor]):  # A backend would take the call before it for an integer one.
        context.discard(builder.created)
        return
    codes_of = _on_codes(builder, codes)
    moved = {quantize: codes_of(source_of(quantize)) for quantize in quantizes}
    context.replace_if_cheaper(moved, builder.created, "quantized before the movement")


def _dequantize_last(context: Context, dequantize: Node) -> None:
    moves = list(_moves_of(context, dequantize))
    inner = {*moves, *map(source_of, moves)} - {dequantize}
    leaves = [move for move in moves if not inner.issuperset(move.users)]
    if all(map(is_reshape, moves)) or any(map(is_quantize, (user for x in leaves for user in x.users))):
        return
    builder = context.builder(dequantize.next, dequantize)
    codes_of = _on_codes(builder, {dequantize: source_of(dequantize)})
    moved = {}
    for leaf in leaves:
        codes, builder.before = codes_of(leaf), leaf
        moved[leaf] = builder.rebuild(dequantize, {"input": codes})
    context.replace_if_cheaper(moved, builder.created, "dequantized after the movement")


def _on_codes(builder: Builder, known: dict[Node, Node]) -> Callable[[Node], Node]:
    """Return a function that gives the codes of a moved tensor, and repeats each move once for that."""

    def codes_of(tensor: Node) -> Node:
        if tensor not in known:
            codes = codes_of(moved_tensor(tensor))
            builder.before = tensor  # The move's sizes may be computed only just before it.
            known[tensor] = repeat_move(builder, tensor, codes)
        return known[tensor]

    return codes_of
