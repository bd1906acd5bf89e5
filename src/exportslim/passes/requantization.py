"""Move quantized tensors as integers, and drop requantization that changes nothing.

    q(permute(dq(x)))     ->    permute(x)        where dq and q have the same parameters
    q(cat([dq(x), y]))    ->    cat([x, q(y)])

A bare integer cat is made only for a target that moves quantized tensors.
"""

from collections.abc import Callable

import torch
from torch.fx import Node

from exportslim.analysis.identity import key_of
from exportslim.analysis.index_maps import only_moves
from exportslim.driver.context import Context
from exportslim.graph import sizes
from exportslim.graph.builder import Builder
from exportslim.graph.nodes import arguments, dtype_of, is_getitem, name_of, shape_of, source_of
from exportslim.ops.families import is_reshape, slice_of
from exportslim.ops.qdq import is_dequantize, is_quantize, parameters_of

_EXACT_IN_FLOAT32 = (torch.int8, torch.uint8, torch.int16, torch.uint16)
_SCALES = (1e-30, 1e30)  # between which no code overflows or underflows


def moved_tensor(move: Node) -> Node:
    return source_of(source_of(move) if is_getitem(move) else move)


def repeat_move(builder: Builder, move: Node, codes: Node) -> Node:
    """Return the codes moved as a call moves the floats that they stand for."""
    if is_reshape(move):
        return builder.reshape(codes, shape_of(move))
    if is_getitem(move) and (found := slice_of(move)):
        return builder.reshape(builder.crop(codes, found[1]), shape_of(move))
    return builder.rebuild(move, {"self": codes})


def drop_requantization(context: Context, in_scope: Callable[[Node], bool] = lambda node: True) -> None:
    for quantize in context.candidates(lambda node: is_quantize(node) and in_scope(node)):
        moves, x = [], source_of(quantize)
        while only_moves(x) and context.is_free(x):
            moves.append(x)
            x = moved_tensor(x)
        if not _undoes(context, quantize, x, bool(moves)):
            if not moves and name_of(x) == "cat" and context.target.moves_quantized:
                _join_as_integers(context, quantize, x)
            continue
        builder, codes = context.builder(quantize), source_of(x)
        for move in reversed(moves):
            codes = repeat_move(builder, move, codes)
        what = (
            "moved integers, with no requantization"
            if moves
            else "removed a requantization that changes nothing"
        )
        context.replace(quantize, codes, what)


def _join_as_integers(context: Context, quantize: Node, cat: Node) -> None:
    parts, builder = arguments(cat)["tensors"], context.builder(quantize)
    if "per_tensor" not in name_of(quantize) or not context.is_free(cat):
        return
    if any(dtype_of(part) != dtype_of(cat) or sizes.is_empty(shape_of(part)) for part in parts):
        return
    codes = [
        source_of(part)
        if _undoes(context, quantize, part, True)
        else builder.rebuild(quantize, {"input": part})
        for part in parts
    ]
    joined = builder.rebuild(cat, {"tensors": codes})
    context.replace_if_cheaper({quantize: joined}, builder.created, "joined integers in place of floats")


def _undoes(context: Context, quantize: Node, dequantize: Node, moved: bool) -> bool:
    """Whether quantizing gives back exactly the codes that were dequantized."""
    args = arguments(quantize)
    if not is_dequantize(dequantize) or not context.is_free(dequantize):
        return False
    if dtype_of(dequantize) != torch.float32 or dtype_of(quantize) != dtype_of(source_of(dequantize)):
        return False
    if "quant_min" not in args or dtype_of(quantize) not in _EXACT_IN_FLOAT32 or (moved and "axis" in args):
        return False
    if name_of(quantize) != name_of(dequantize).replace("::de", "::"):
        return False
    ours, theirs = (
        [_known(context, value) for value in parameters_of(node)] for node in (quantize, dequantize)
    )
    if key_of(ours) != key_of(theirs) or isinstance(ours[0], Node):
        return False
    scales = torch.as_tensor(ours[0], dtype=torch.float64)
    if not bool(((_SCALES[0] < scales) & (scales < _SCALES[1])).all()):
        return False
    lowest, highest = _range_of(source_of(dequantize))
    return isinstance(args["quant_min"], int) and args["quant_min"] <= lowest and highest <= args["quant_max"]


def _known(context: Context, value: object) -> object:
    constant = context.editor.constant(value)
    return value if constant is None else constant


def _range_of(codes: Node) -> tuple[int, int]:
    """Return the least and the greatest code that the tensor can hold.

    Quantizing clamps, so it undoes only codes that are known to lie in its range.
    """
    x = codes
    while only_moves(x):
        x = moved_tensor(x)
    args = arguments(x) if is_quantize(x) else {}
    if isinstance(lowest := args.get("quant_min"), int) and isinstance(highest := args["quant_max"], int):
        return lowest, highest
    return torch.iinfo(dtype_of(codes)).min, torch.iinfo(dtype_of(codes)).max
