"""The many spellings of one kind of operator."""

from torch.fx import Node

from exportslim.graph.nodes import arguments, name_of, rank_of, source_of

RESHAPES = frozenset(
    {"view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze"}
    | {"view_as", "reshape_as", "ravel", "alias", "detach"}
)
PERMUTES = frozenset(
    {"permute", "transpose", "t", "movedim", "moveaxis", "swapaxes", "swapdims", "numpy_T", "mT"}
)
SLICES = frozenset({"slice", "select", "narrow"})
SPLITS = frozenset({"split", "split_with_sizes", "chunk", "unbind", "tensor_split"})
CONVOLUTIONS = frozenset({"conv1d", "conv2d", "conv3d", "convolution"})


def order_of(node: Node) -> list[int]:
    """The operand's axis behind each axis of a permute's result, however the permute is spelled."""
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
