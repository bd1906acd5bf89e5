"""Singular values and the pseudoinverse, by one-sided Jacobi rotations in a loop.

Singular vectors get no rule, since their signs would differ from LAPACK's.
"""

from typing import Any

import torch
from torch import Tensor

from exportslim.graph.private import is_composite
from exportslim.lowering import private
from exportslim.lowering.legalize.rules.matrices import is_small
from exportslim.lowering.legalize.rules.registry import RuleKind, legalizes
from exportslim.lowering.legalize.rules.tensors import constant, padded

aten = torch.ops.aten

_SWEEPS = 16  # convergence is quadratic, and takes about ten for the largest matrix


def _orthogonalized(rows: Tensor, width: int) -> Tensor:
    """Return the rows rotated until their first ``width`` elements are orthogonal. One of zeros may be added.

    Each step rotates all of the upper half against the lower, and then moves them on as in a round robin.
    """
    rows = padded(rows, -2, 0, rows.shape[-2] % 2)
    count, half = rows.shape[-2], rows.shape[-2] // 2
    moves = [0, half, *range(1, half - 1), *range(half + 1, count), half - 1] if half > 1 else [0, 1]

    def rotate(step: Tensor, rows: Tensor, order: Tensor) -> Any:
        upper, lower = rows.split(half, -2)
        a, b = upper[..., :width], lower[..., :width]
        overlap, excess = (a * b).sum(-1, keepdim=True), (a * a - b * b).sum(-1, keepdim=True)
        angle = torch.where(overlap == 0, 0, (2 * overlap / excess).atan() / 2)
        cos, sin = angle.cos(), angle.sin()
        rotated = torch.cat([cos * upper + sin * lower, cos * lower - sin * upper], -2)
        return step + 1, rotated.index_select(-2, order)

    start = [torch.zeros([], dtype=torch.int64), rows.clone(memory_format=torch.contiguous_format)]
    order = constant(lambda: torch.tensor(moves))
    return private.while_loop(lambda step, *_: step < _SWEEPS * (count - 1), rotate, start, [order])[1]


def _is_real_and_small(a: Tensor) -> bool:
    return is_small(a) and a.is_floating_point() and a.numel() != 0


@legalizes("aten::_linalg_svd", kind=RuleKind.EARLY)
def singular_values(a: Tensor, *_: Any, **__: Any) -> Any:
    if not _is_real_and_small(a):
        return NotImplemented
    wide = (a if a.shape[-2] <= a.shape[-1] else a.mT).double()
    rows = _orthogonalized(wide, wide.shape[-1])
    return None, (rows * rows).sum(-1).sqrt().topk(wide.shape[-2]).values.to(a.dtype), None


@legalizes(aten.linalg_pinv.atol_rtol_tensor, kind=RuleKind.EARLY)
def pseudoinverse(a: Tensor, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Any:
    if not _is_real_and_small(a):
        return NotImplemented
    a, (height, width) = a.tril() + a.tril(-1).mT if hermitian else a, a.shape[-2:]
    if height > width:
        return pseudoinverse(a.mT, atol=atol, rtol=rtol).mT
    # The same rotations turn an identity beside the matrix into its left singular vectors.
    identity = torch.eye(height, dtype=a.dtype).expand(*a.shape[:-2], -1, -1)
    right, left = _orthogonalized(torch.cat([a, identity], -1).double(), width).split([width, height], -1)
    squares = (right * right).sum(-1)
    atol = squares.new_zeros([]) if atol is None else atol
    rtol = torch.where(atol > 0, 0, torch.finfo(a.dtype).eps * width) if rtol is None else rtol
    cutoff = torch.maximum(atol, rtol * squares.amax(-1).sqrt())
    inverses = torch.where(squares.sqrt() > cutoff[..., None], 1 / squares, 0)
    return ((right * inverses[..., None]).mT @ left).to(a.dtype)


# These may come down to one of the two above, which must show before bodies are cut out.
_COMPOSITES = "linalg_svd linalg_svdvals linalg_norm linalg_matrix_norm nuclear_norm linalg_cond"
for _name in (*_COMPOSITES.split(), "linalg_matrix_rank", "linalg_pinv", "pinverse"):
    _packet = getattr(aten, _name)
    for _operator in (getattr(_packet, overload) for overload in _packet.overloads()):
        if is_composite(_operator):
            legalizes(_operator, kind=RuleKind.EARLY)(_operator.decompose)
