"""Move quantized tensors as integers, and drop requantization that changes nothing.

    q(permute(dq(x)))     ->    permute(x)        where dq and q have the same parameters
    q(cat([dq(x), y]))    ->    cat([x, q(y)])

A bare integer cat is made only for a target that moves quantized tensors.
"""

import torch
from torch.fx import Node

from exportslim.analysis.identity import key_of
from exportslim.analysis.index_maps import is_mapped
from exportslim.graph import sizes
from exportslim.graph.builder import Builder
from exportslim.graph.families import SLICES, is_reshape, slice_of
from exportslim.graph.nodes import arguments, dtype_of, is_getitem, is_tensor, name_of, shape_of, source_of
from exportslim.graph.quantization import is_dequantize, is_quantize, parameters_of
from exportslim.passes.context import Context

_EXACT_IN_FLOAT32 = (torch.int8, torch.uint8, torch.int16, torch.uint16)
_SCALES = (1e-30, 1e30)  # between which no code overflows or underflows


def _only_moves(node: Node) -> bool:
    return is_mapped(node) or name_of(node) in SLICES or (is_getitem(node) and slice_of(node) is not None)


def _moved(node: Node) -> Node:
    return source_of(source_of(node) if is_getitem(node) else node)


def drop_requantization(context: Context) -> None:
    for quantize in context.candidates(is_quantize):
        moves, x = [], source_of(quantize)
        while _only_moves(x) and context.is_free(x):
            moves.append(x)
            x = _moved(x)
        if not _undoes(context, quantize, x, bool(moves)):
            if not moves and name_of(x) == "cat" and context.target.moves_quantized:
                _join_as_integers(context, quantize, x)
            continue
        builder, codes = context.builder(quantize), source_of(x)
        for move in reversed(moves):
            if is_reshape(move):
                codes = builder.reshape(codes, shape_of(move))
            elif is_getitem(move) and (found := slice_of(move)):
                codes = builder.reshape(builder.crop(codes, found[1]), shape_of(move))
            else:
                codes = builder.rebuild(move, {"self": codes})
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
    """Quantizing clamps, so it undoes only codes that are known to lie in its range."""
    x = codes
    while _only_moves(x):
        x = _moved(x)
    args = arguments(x) if is_quantize(x) else {}
    if isinstance(lowest := args.get("quant_min"), int) and isinstance(highest := args["quant_max"], int):
        return lowest, highest
    return torch.iinfo(dtype_of(codes)).min, torch.iinfo(dtype_of(codes)).max


def wrap_integer_movement(context: Context) -> None:
    """For a backend that takes movement only as a unit: ``permute(q(x)) -> q(permute(dq(q(x))))``."""
    for node in context.candidates(_rescales_as_it_moves):
        context.left_work = True  # the movement may now join a chain
        builder, dequantize = context.builder(node), source_of(node)
        codes = _moving(builder, node, source_of(dequantize))
        context.editor.replace(node, builder.rebuild(dequantize, {"input": codes}))
        context.discard([node])
    for node in context.candidates(lambda node: _moves_result_of(node, "quantize")):
        builder, quantize = context.builder(node), source_of(node)
        inverse = torch.ops.quantized_decomposed.dequantize_per_tensor.default
        moved = _moving(builder, node, builder.call(inverse, quantize, *parameters_of(quantize)))
        context.editor.replace(node, builder.rebuild(quantize, {"input": moved}))
        context.discard([node])


def _moves_result_of(node: Node, conversion: str) -> bool:
    if not _only_moves(node) or not is_tensor(node) or is_getitem(node):
        return False
    source = source_of(node)
    is_static = len(source.all_input_nodes) == 1
    return is_static and name_of(source) == f"quantized_decomposed::{conversion}_per_tensor"


def _rescales_as_it_moves(node: Node) -> bool:
    """XNNPACK takes ``q(view(dq(x)))`` as a unit, and then fails to load it if the two scales differ."""
    return _moves_result_of(node, "dequantize") and any(
        is_quantize(user) and parameters_of(user)[:2] != parameters_of(source_of(node))[:2]
        for user in node.users
    )


def _moving(builder: Builder, move: Node, x: Node) -> Node:
    return builder.reshape(x, shape_of(move)) if is_reshape(move) else builder.rebuild(move, {"self": x})
