"""Linear algebra on small matrices of a static size, unrolled over their columns.

The runtime cannot raise, so a singular or indefinite matrix gives infinities or NaN where eager raises.
"""

from typing import Any

import torch
from torch import Tensor

from exportslim.graph import sizes
from exportslim.lowering.legalize.rules.registry import legalizes

aten = torch.ops.aten

LARGEST_MATRIX = 64  # each column adds about twenty nodes
_TAYLOR_TERMS, _SQUARINGS = 8, 16


def is_small(matrix: Tensor) -> bool:
    return (
        sizes.is_static(*matrix.shape[-2:])
        and 0 < min(matrix.shape[-2:]) <= max(matrix.shape[-2:]) <= LARGEST_MATRIX
    )


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-2], dtype=like.dtype)


def _swapped(positions: Tensor, first: int, second: Tensor) -> Tensor:
    return torch.where(positions == first, second, torch.where(positions == second, first, positions))


def _pivoted(rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the rows with the largest candidate for pivot ``k`` swapped into place, and where it was."""
    best = rows[..., k:, k : k + 1].abs().argmax(-2, keepdim=True) + k
    return rows.gather(-2, _swapped(torch.arange(rows.shape[-2])[:, None], k, best).expand(rows.shape)), best


def _eliminate(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return Gauss-Jordan elimination with partial pivoting, and pivots whose product is the determinant."""
    row = torch.arange(rows.shape[-2])[:, None]
    pivots = []
    for k in range(rows.shape[-2]):
        rows, best = _pivoted(rows, k)
        pivot = rows[..., k : k + 1, k : k + 1]
        pivots.append(torch.where(best == k, pivot, -pivot)[..., 0])
        scaled = rows[..., k : k + 1, :] / pivot
        # Below a zero pivot all is zero already, and the other pivots must stay numbers.
        reduced = rows - rows[..., k : k + 1] * torch.where(pivot == 0, 0, scaled)
        rows = torch.where(row == k, scaled, reduced)
    return rows, torch.cat(pivots, -1)


def _broadcast(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)


def _solve(a: Tensor, b: Tensor) -> Tensor:
    rows, _ = _eliminate(torch.cat(_broadcast(a, b), -1).double())
    return rows[..., a.shape[-1] :].to(a.dtype)


def _first_fault(is_fault: Tensor) -> Tensor:
    """Return LAPACK's ``info``: the position of the first fault counted from one, or zero."""
    return torch.where(is_fault.any(-1), is_fault.byte().argmax(-1) + 1, 0).int()


def _singularity(a: Tensor) -> Tensor:
    return _first_fault(_eliminate(a.double())[1] == 0)


@legalizes(aten.linalg_lu_factor_ex.default)
def lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> Any:
    if not is_small(a):
        return NotImplemented
    rows, row, column = a.double(), torch.arange(a.shape[-2])[:, None], torch.arange(a.shape[-1])
    swaps = []
    for k in range(min(a.shape[-2:])):
        rows, best = _pivoted(rows, k)
        swaps.append(best[..., 0] + 1)
        head = rows[..., k : k + 1, k : k + 1]
        ratios = torch.where(head == 0, 0, rows[..., k : k + 1] / head)
        updated = torch.where(column == k, ratios, rows - ratios * rows[..., k : k + 1, :])
        rows = torch.where((row > k) & (column >= k), updated, rows)
    return rows.to(a.dtype), torch.cat(swaps, -1).int(), _first_fault(rows.diagonal(0, -2, -1) == 0)


@legalizes(aten.lu_unpack.default)
def lu_unpack(factors: Tensor, swaps: Tensor, with_data: bool = True, with_swaps: bool = True) -> Any:
    if not (is_small(factors) and with_data and with_swaps):
        return NotImplemented
    rank, row = min(factors.shape[-2:]), torch.arange(factors.shape[-2])
    order = row.expand(factors.shape[:-1])
    for k in range(rank):
        order = order.gather(-1, _swapped(row, k, swaps[..., k : k + 1].long() - 1))
    permutation = (order.unsqueeze(-2) == row[:, None]).to(factors.dtype)
    return (
        permutation,
        factors[..., :rank].tril(-1) + _identity(factors)[:, :rank],
        factors[..., :rank, :].triu(),
    )


@legalizes(aten.linalg_lu.default)
def lu(a: Tensor, *, pivot: bool = True) -> Any:
    return lu_unpack(*lu_factor(a)[:2]) if is_small(a) else NotImplemented


@legalizes(aten.linalg_lu_solve.default)
def lu_solve(factors: Tensor, swaps: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False) -> Any:
    if not is_small(factors):
        return NotImplemented
    permutation, lower, upper = lu_unpack(factors.double(), swaps)
    a = permutation @ lower @ upper
    a = a.mT if adjoint else a
    return (_solve(a, b.double()) if left else _solve(a.mT, b.mT.double()).mT).to(b.dtype)


@legalizes(aten.linalg_inv_ex.default)
def inverse(a: Tensor, *, check_errors: bool = False) -> Any:
    return (_solve(a, _identity(a)), _singularity(a)) if is_small(a) else NotImplemented


@legalizes(aten._linalg_solve_ex.default)
def solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    if not is_small(a):
        return NotImplemented
    if b.dim() == 1 or sizes.same_shape(b.shape, a.shape[:-1]):
        return _solve(a, b[..., None])[..., 0], None, None, _singularity(a)
    return _solve(a, b) if left else _solve(a.mT, b.mT).mT, None, None, _singularity(a)


@legalizes(aten._linalg_det.default)
def determinant(a: Tensor) -> Any:
    if sizes.is_empty(a.shape[-1:]):
        return a.new_ones(a.shape[:-2]), None, None
    return (_eliminate(a.double())[1].prod(-1).to(a.dtype), None, None) if is_small(a) else NotImplemented


@legalizes(aten._linalg_slogdet.default)
def log_determinant(a: Tensor) -> Any:
    if sizes.is_empty(a.shape[-1:]):
        return a.new_ones(a.shape[:-2]), a.new_zeros(a.shape[:-2]), None, None
    if not is_small(a):
        return NotImplemented
    _, pivots = _eliminate(a.double())
    return pivots.sign().prod(-1).to(a.dtype), pivots.abs().log().sum(-1).to(a.dtype), None, None


@legalizes(aten.linalg_solve_triangular.default)
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    if not is_small(a):
        return NotImplemented
    if not left:
        return solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    a, x = _broadcast(a, b)
    size = a.shape[-1]
    row = torch.arange(size)[:, None]
    for k in reversed(range(size)) if upper else range(size):
        known = x[..., k : k + 1, :] if unitriangular else x[..., k : k + 1, :] / a[..., k : k + 1, k : k + 1]
        rest = torch.where(row < k if upper else row > k, x - a[..., k : k + 1] * known, x)
        x = torch.where(row == k, known, rest)
    return x


@legalizes(aten.triangular_solve.default)
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unit: bool = False
) -> Any:
    if not is_small(a):
        return NotImplemented
    solved = solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unit)
    return solved, _broadcast(a, b)[0].clone()


@legalizes(aten.linalg_cholesky_ex.default)
def cholesky_ex(a: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
    if not is_small(a):
        return NotImplemented
    rest, row = (a.mT if upper else a).double(), torch.arange(a.shape[-1])[:, None]
    columns = []
    for k in range(a.shape[-1]):
        columns.append(
            torch.where(row >= k, rest[..., k : k + 1] / rest[..., k : k + 1, k : k + 1].sqrt(), 0)
        )
        rest = rest - columns[-1] * columns[-1].mT
    lower = torch.cat(columns, -1).to(a.dtype)
    return lower.mT if upper else lower, _first_fault(~(lower.diagonal(0, -2, -1) > 0))


@legalizes(aten.cholesky_solve.default)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Any:
    if not is_small(factor):
        return NotImplemented
    lower = factor.mT if upper else factor
    return solve_triangular(lower.mT, solve_triangular(lower, b, upper=False), upper=True)


@legalizes(aten.cholesky_inverse.default)
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Any:
    return cholesky_solve(_identity(factor), factor, upper)


@legalizes(aten.geqrf.default)
def geqrf(a: Tensor) -> Any:
    """Householder reflections, with LAPACK's choice of signs, stored below the diagonal of R."""
    if not is_small(a):
        return NotImplemented
    r, row, column = a.double(), torch.arange(a.shape[-2])[:, None], torch.arange(a.shape[-1])
    scales = []
    for k in range(min(a.shape[-2:])):
        head, tail = r[..., k : k + 1, k : k + 1], torch.where(row > k, r[..., k : k + 1], 0)
        below = tail.square().sum(-2, keepdim=True)
        length = torch.copysign((head * head + below).sqrt(), head)
        scales.append(torch.where(below == 0, 0, (head + length) / length))
        normal = torch.where(row == k, 1, torch.where(below == 0, 0, tail / (head + length)))
        reflected = torch.where(column >= k, r - scales[-1] * normal * (normal.mT @ r), r)
        r = torch.where((row > k) & (column == k), normal, reflected)
    return r.to(a.dtype), torch.cat(scales, -1)[..., 0, :].to(a.dtype)


def _reflections(normals: Tensor, scales: Tensor) -> Tensor:
    """Return the square matrix that is the product of the reflections."""
    row = torch.arange(normals.shape[-2])[:, None]
    q = _identity(normals).expand(*normals.shape[:-2], -1, -1)
    for k in range(scales.shape[-1]):
        normal = torch.where(row > k, normals[..., k : k + 1], (row == k).to(normals.dtype))
        q = q - (q @ normal) * scales[..., k, None, None] * normal.mT
    return q


@legalizes(aten.linalg_householder_product.default)
def householder_product(normals: Tensor, scales: Tensor) -> Any:
    return _reflections(normals, scales)[..., : normals.shape[-1]] if is_small(normals) else NotImplemented


@legalizes(aten.ormqr.default)
def ormqr(normals: Tensor, scales: Tensor, x: Tensor, left: bool = True, transpose: bool = False) -> Any:
    if not is_small(normals):
        return NotImplemented
    q = _reflections(normals, scales)
    q = q.mT if transpose else q
    return q @ x if left else x @ q


@legalizes(aten.linalg_qr.default)
def qr(a: Tensor, mode: str = "reduced") -> Any:
    if not is_small(a):
        return NotImplemented
    packed, scales = geqrf(a)
    kept = a.shape[-2] if mode == "complete" else min(a.shape[-2:])
    q = a.new_zeros(0) if mode == "r" else _reflections(packed, scales)[..., :kept]
    return q, packed[..., :kept, :].triu()


@legalizes(aten.linalg_matrix_exp.default)
def matrix_exp(a: Tensor) -> Tensor:
    """Scaling and squaring, of the difference from the identity so that small entries keep their digits."""
    scaled, identity = a.double() / 2**_SQUARINGS, _identity(a).double()
    excess = scaled / _TAYLOR_TERMS
    for k in reversed(range(1, _TAYLOR_TERMS)):
        excess = (scaled + scaled @ excess) / k
    for _ in range(_SQUARINGS):
        excess = 2 * excess + excess @ excess
    return (identity + excess).to(a.dtype)


@legalizes(aten.addbmm.default)
def addbmm(x: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@legalizes("aten::_int_mm")
def integer_product(a: Tensor, b: Tensor) -> Tensor:
    return a.int() @ b.int()


@legalizes(aten.bilinear.default)
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    halfway = torch.nn.functional.linear(b, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    product = (halfway * a.unsqueeze(-2)).sum(-1)
    return product if bias is None else product + bias


@legalizes(aten._trilinear.default)
def trilinear(a: Tensor, b: Tensor, c: Tensor, *axes: Any) -> Tensor:
    """``axes`` are those that each factor lacks, and then those that are summed."""
    rank = a.dim() + len(axes[0])
    has = [[dim for dim in range(rank) if dim not in lacking] for lacking in axes[:4]]
    return torch.einsum(a, has[0], b, has[1], c, has[2], has[3])
