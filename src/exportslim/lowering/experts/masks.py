"""Finding the masks by which a loop selects the tokens of one expert.

chosen == 3        (chosen == 3).any(-1)        one_hot(chosen).permute(2, 1, 0)[3]
"""

from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from exportslim.graph import sizes
from exportslim.graph.nodes import (
    arguments,
    dtype_of,
    index_of,
    is_getitem,
    is_tensor,
    name_of,
    rank_of,
    shape_of,
    source_of,
)
from exportslim.ops.elementwise import named_axes
from exportslim.ops.families import COPIES, PERMUTES, is_reshape, order_of, slice_of

_EXPERTS = -1  # in place of an axis of ``chosen``, for the axis that ``one_hot`` adds
_INTEGERS = (torch.int32, torch.int64)


@dataclass(frozen=True)
class Mask:
    """A tensor that is not zero where ``chosen == expert``.

    Attributes:
        axes: The axis of ``chosen`` behind each of its own. Along any other, one match is enough.
    """

    chosen: Node
    axes: tuple[int, ...]
    expert: int | None

    def matches_once_along(self, axis: int) -> bool:
        """Return whether the choices along an axis all differ, as those of one ``topk`` do."""
        chosen = self.chosen
        is_top = is_getitem(chosen) and index_of(chosen) == 1 and name_of(source_of(chosen)) == "topk"
        return sizes.is_one(shape_of(chosen)[axis]) or (is_top and named_axes(source_of(chosen)) == [axis])


@dataclass(frozen=True)
class Coordinate:
    """A vector with the position, along one axis of ``chosen``, of each element that a mask selects."""

    mask: Mask
    axis: int


def mask_of(x: Node) -> Mask | None:
    mask = _traced_back(x)
    return mask if mask and mask.axes and mask.expert is not None and mask.expert >= 0 else None


def coordinates_of(index: Node) -> list[Coordinate] | None:
    """Return the vectors that an index stands for: all of a mask's, or one of its ``nonzero``."""
    if dtype_of(index) == torch.bool:
        return [Coordinate(mask, axis) for axis in mask.axes] if (mask := mask_of(index)) else None
    found = _column_of_nonzero(index) if rank_of(index) == 1 else None
    mask = found and mask_of(source_of(found[0]))
    return [Coordinate(mask, mask.axes[found[1]])] if found and mask else None


def _column_of_nonzero(x: Node) -> tuple[Node, int] | None:
    call = source_of(x) if is_getitem(x) else x
    if call is not x and name_of(call) in ("where", "nonzero_numpy"):
        return call, index_of(x)
    if not (is_reshape(call) or name_of(call) in ("select", "unbind")):
        return None
    if name_of(matrix := source_of(call)) not in ("nonzero", "argwhere"):
        return None
    if is_reshape(call):
        return (matrix, 0) if shape_of(matrix)[1] == 1 else None
    column = index_of(x) if call is not x else arguments(call)["index"]
    return (matrix, column) if named_axes(call) == [1] and isinstance(column, int) else None


def _traced_back(x: Node) -> Mask | None:
    name, args = name_of(x), arguments(x) if x.op == "call_function" else {}
    if not is_tensor(x):
        return None
    if name in ("one_hot", "eq") and dtype_of(chosen := source_of(x)) in _INTEGERS:
        axes = tuple(range(rank_of(chosen)))
        if name == "one_hot":
            return Mask(chosen, (*axes, _EXPERTS), None)
        return Mask(chosen, axes, args["other"]) if type(args["other"]) is int else None
    keeps_zeros = name in COPIES or (name in ("ne", "gt") and args["other"] == 0)
    is_reduction = name in ("any", "sum") and args.get("dim") not in (None, []) and not args["keepdim"]
    part = slice_of(x)
    if not (keeps_zeros or is_reduction or part or name in PERMUTES):
        return None
    if (mask := _traced_back(part[0] if part else source_of(x))) is None or keeps_zeros:
        return mask
    if name in PERMUTES:
        return replace(mask, axes=tuple(mask.axes[dim] for dim in order_of(x)))
    dropped = [mask.axes[dim] for dim in named_axes(source_of(x) if is_getitem(x) else x)]
    left = replace(mask, axes=tuple(axis for axis in mask.axes if axis not in dropped))
    if not part:
        return None if _EXPERTS in dropped else left
    if dropped != [_EXPERTS] or rank_of(x) != len(left.axes):
        return None
    expert = part[1][mask.axes.index(_EXPERTS)].start
    return replace(left, expert=expert) if isinstance(expert, int) else None
