"""Finding the stored matrices behind an operand, past transposes, slices, casts and one lookup."""

from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from exportslim.graph import sizes
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import (
    arguments,
    dtype_of,
    is_getitem,
    is_tensor,
    name_of,
    rank_of,
    shape_of,
    source_of,
)
from exportslim.graph.spans import Box
from exportslim.ops.families import COPIES, PERMUTES, is_reshape, order_of, slice_of
from exportslim.ops.half import is_widening

MOST_EXPERTS = 1024  # Each is lowered by itself, and a longer stack is a table more than a mixture.


@dataclass(frozen=True)
class Stack:
    """An operand that is ``matrices``, or ``matrices[chosen]``, in any shape of its leading axes.

    Attributes:
        path: The nodes from the stored tensor to the operand.
    """

    matrices: torch.Tensor
    chosen: Node | None
    path: tuple[Node, ...]

    def products_with(self, builder: Builder, x: Node, is_transposed: bool) -> list[Node]:
        """Return ``x @ matrix`` for each matrix, or ``x @ matrix.T``, as layers with weights of their own."""
        results = []
        for matrix in self.matrices if is_transposed else self.matrices.mT:
            weight = builder.constant(matrix, like=self.path[0])
            weight = weight if dtype_of(weight) == dtype_of(x) else builder.cast(weight, dtype_of(x))
            results.append(builder.call(torch.ops.aten.linear.default, x, weight))
        return results


def stack_behind(editor: Editor, x: Node) -> Stack | None:
    stack = _traced_back(editor, x)
    if stack is None or stack.matrices.dim() != 3 or not stack.matrices.is_floating_point():
        return None
    return stack if stack.matrices.numel() and 1 < len(stack.matrices) <= MOST_EXPERTS else None


def index_of_lookup(node: Node) -> Node | None:
    """Return the integers by which a call looks up along the first of three axes, if it does."""
    if name_of(node) not in ("index", "index_select") or rank_of(source_of(node)) != 3:
        return None
    args = arguments(node)
    index, *others = args["indices"] if "indices" in args else [None if args["dim"] % 3 else args["index"]]
    return index if index and not any(others) and dtype_of(index) in (torch.int32, torch.int64) else None


def _traced_back(editor: Editor, x: Node) -> Stack | None:
    if (tensor := editor.constant(x)) is not None:
        return Stack(tensor.detach(), None, (x,))
    if not is_tensor(x) or not (_moves(x) or _keeps_values(x) or index_of_lookup(x)):
        return None
    call = source_of(x) if is_getitem(x) else x
    if (stack := _traced_back(editor, source_of(call))) is None:
        return None
    stack = replace(stack, path=(*stack.path, call, x))
    if chosen := index_of_lookup(x):
        return None if stack.chosen else replace(stack, chosen=chosen)
    if _keeps_values(x):
        return stack
    matrices = _each_moved(stack.matrices, x) if stack.chosen else _moved(stack.matrices, x)
    return None if matrices is None else replace(stack, matrices=matrices)


def _moves(x: Node) -> bool:
    return name_of(x) in PERMUTES or is_reshape(x) or slice_of(x) is not None


def _keeps_values(x: Node) -> bool:
    return is_widening(x) or (name_of(x) in COPIES and dtype_of(x) == dtype_of(source_of(x)))


def _moved(tensor: torch.Tensor, x: Node) -> torch.Tensor | None:
    """Return what a call makes of a stored tensor."""
    if name_of(x) in PERMUTES:
        return tensor.permute(order_of(x))
    window = _as_slices(found[1]) if (found := slice_of(x)) else ()
    return None if window is None else tensor[window].reshape(shape_of(x))


def _each_moved(matrices: torch.Tensor, x: Node) -> torch.Tensor | None:
    """Return what a call makes of each gathered matrix, if it leaves them whole and in their order."""
    if rank_of(x) < 2:
        return None
    if name_of(x) in PERMUTES:
        *leading, rows, columns = order_of(x)
        is_in_order = leading == list(range(len(leading)))
        return (matrices if rows < columns else matrices.mT) if is_in_order else None
    if found := slice_of(x):
        source, box = found
        keeps_all = all(span.covers(size) for span, size in zip(box[:-2], shape_of(source), strict=False))
        if not keeps_all or (window := _as_slices(box[-2:])) is None:
            return None
        matrices = matrices[:, window[0], window[1]]
    return matrices if sizes.same_shape(shape_of(x)[-2:], matrices.shape[1:]) else None


def _as_slices(box: Box) -> tuple[slice, ...] | None:
    if not all(sizes.is_static(span.start, span.count, span.step) for span in box):
        return None
    return tuple(slice(span.start, span.last + 1, span.step) for span in box)
