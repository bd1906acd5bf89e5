"""Families of operators: the many names that one kind of operation goes by."""

import sys

import torch
from torch.fx import Node

from exportslim.graph import sizes
from exportslim.graph.nodes import (
    arguments,
    index_of,
    is_getitem,
    name_of,
    rank_of,
    shape_of,
    source_of,
    tensors_of,
    value_of,
)
from exportslim.graph.spans import Box, Span, whole

RESHAPES = frozenset(
    {"view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze"}
    | {"view_as", "reshape_as", "ravel", "alias", "detach"}
)
PERMUTES = frozenset(
    {"permute", "transpose", "t", "movedim", "moveaxis", "swapaxes", "swapdims", "numpy_T", "mT"}
)
SLICES = frozenset({"slice", "select", "narrow"})
SPLITS = frozenset({"split", "split_with_sizes", "chunk", "unbind", "tensor_split"})
# What writes each kind of slice back into a copy of its operand.
SCATTERS = {"slice": torch.ops.aten.slice_scatter.default, "select": torch.ops.aten.select_scatter.default}
# Each gives its first operand with some elements replaced.
UPDATES = frozenset({"index_put", "index_copy", "slice_scatter", "select_scatter", "scatter", "copy"})
EXPANDS = frozenset({"expand", "expand_as", "broadcast_to"})
CATS = frozenset({"cat", "concat", "concatenate"})
JOINS = CATS | {"stack"}
REPEATS = EXPANDS | {"repeat", "repeat_interleave"}
# Every other operator that moves or picks elements, and computes none.
OTHER_MOVEMENT = frozenset(
    {"clone", "contiguous", "roll", "flip", "constant_pad_nd", "pad"}
    | {"embedding", "index", "index_select", "gather"}
)
STRICT_VIEWS = frozenset({"view", "_unsafe_view", "view_as"})  # the reshapes that fail where they must copy
COPIES = frozenset({"clone", "contiguous", "lift_fresh_copy", "_to_copy", "to", "type_as"})  # casts too
DROPOUTS = frozenset({"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"})
# Arithmetic that every backend broadcasts.
BROADCASTING = frozenset({"add", "sub", "mul", "div", "maximum", "minimum", "where"})
CONJUNCTIONS = frozenset({"logical_and", "bitwise_and", "__and__"})
CONVOLUTIONS = frozenset({"conv1d", "conv2d", "conv3d", "convolution"})
# With the arguments that hold the left and the right factor.
MATMULS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "matmul": ("self", "other"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}
ATTENTION = "scaled_dot_product_attention"

_SHAPED_LIKE_SELF = frozenset({"new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"})
_OVERWRITE_SELF = frozenset({"fill", "copy"})
_SHAPED_LIKE_OTHER = frozenset({"expand_as", "view_as", "reshape_as", "type_as"})


def shape_only_operand(node: Node) -> Node | None:
    """Return the operand of which the node reads the shape or the dtype, and no value."""
    name = name_of(node)
    if name in _SHAPED_LIKE_SELF or (name in _OVERWRITE_SELF and node.args[0] is not node.args[1]):
        return arguments(node)["self"]
    if name in _SHAPED_LIKE_OTHER and node.args[0] is not node.args[1]:
        return arguments(node)["other"]
    return None


def value_operands(node: Node) -> list[Node]:
    """Return the operands whose values the node reads."""
    ignored = shape_only_operand(node)
    return [source for source in node.all_input_nodes if source is not ignored]


def is_reshape(node: Node) -> bool:
    """Whether the node only changes a shape. ``view`` also names a cast of bits, which is none."""
    return name_of(node) in RESHAPES and "dtype" not in arguments(node)


def slice_of(node: Node) -> tuple[Node, Box] | None:
    """Return the tensor and the box of it that a slice, or one part of a split, provably is."""
    call = source_of(node) if is_getitem(node) else node
    name = name_of(call)
    if name not in (SLICES if call is node else SPLITS):
        return None
    source, args = source_of(call), arguments(call)
    shape = shape_of(source)
    if not shape or sizes.is_empty(shape):
        return None
    dim = args["dim"] % len(shape)
    count = 1 if name in ("select", "unbind") else shape_of(node)[dim]
    if call is node:
        start = value_of(args["index" if name == "select" else "start"])
    elif name == "unbind":
        start = index_of(node)
    else:
        extents = [part.shape[dim] for part in tensors_of(call)]
        start = sum(extents[: index_of(node)]) if sizes.same(sum(extents), shape[dim]) else "overlapping"
    start, step = 0 if start is None else start, value_of(args.get("step", 1))
    if not isinstance(start, int | torch.SymInt) or not isinstance(step, int):
        return None
    if sizes.at_most(start, -1):
        start = max(start + shape[dim], 0) if sizes.is_static(start, shape[dim]) else start + shape[dim]
    span = Span(start, count, step)
    if not (sizes.at_most(0, start) and sizes.at_most(1, count) and sizes.at_most(start + 1, shape[dim])):
        return None
    if not span.is_linear and not (args["end"] is None or args["end"] == sys.maxsize):
        return None
    box = whole(shape)
    return source, (*box[:dim], span, *box[dim + 1 :])


def order_of(node: Node) -> list[int]:
    """Return the operand's axis behind each axis of a permute's result, for any kind of permute."""
    rank, name, args = rank_of(source_of(node)), name_of(node), list(arguments(node).values())
    order = list(range(rank))
    if rank < 2 or name in ("t", "numpy_T"):
        return order[::-1]
    if name in ("transpose", "swapaxes", "swapdims", "mT"):
        a, b = args[1:] or (-1, -2)
        order[a], order[b] = order[b], order[a]
        return order
    if name in ("movedim", "moveaxis"):
        sources, places = ([d % rank for d in (a if isinstance(a, list | tuple) else [a])] for a in args[1:])
        placed, rest = dict(zip(places, sources, strict=True)), (d for d in order if d not in sources)
        return [placed[d] if d in placed else next(rest) for d in range(rank)]
    return [dim % rank for dim in args[1]]
