"""The calls that Core ML refuses or fails to convert, in forms that it takes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from exportslim.backends.forms import Form, ranks, reductions
from exportslim.graph.nodes import name_of


def forms_of(node: Node) -> list[Form]:
    return [*_FORMS.get(name_of(node), ()), *ranks.forms_on_fewer_axes(node)]


def _without_alpha(operator: Any, a: Tensor, b: Any, alpha: float = 1) -> Any:
    return NotImplemented if alpha == 1 else operator(a, b * alpha)


def _put_on_the_first_axis(
    operator: Any, x: Tensor, indices: Sequence[Tensor | None], rows: Tensor, accumulate: bool = False
) -> Any:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    (axis, index), is_one_vector = given[0], len(given) == 1 and given[0][1].dim() == 1
    if not is_one_vector or index.dtype not in (torch.int32, torch.int64) or rows.dim() > x.dim():
        return NotImplemented
    rows = rows.expand([*x.shape[:axis], index.shape[0], *x.shape[axis + 1 :]])
    return operator(x.movedim(axis, 0), [index], rows.movedim(axis, 0), accumulate).movedim(0, axis)


def _with_epsilon(
    operator: Any, x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Any:
    default = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    return operator(x, shape, weight, default) if eps is None else NotImplemented


_FORMS: dict[str, Sequence[Form]] = {
    "add": [_without_alpha],
    "sub": [_without_alpha],
    "rms_norm": [_with_epsilon],
    "index_put": [_put_on_the_first_axis],
    **{name: [reductions.along_rows] for name in ("argmax", "argmin", "mean", "sum", "amax", "amin")},
}
