"""Calls whose positions or lengths depend on data, in forms that ExecuTorch can plan and gets right."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from exportslim.graph import sizes
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import (
    arguments,
    index_of,
    is_getitem,
    is_tensor,
    name_of,
    rank_of,
    shape_of,
    source_of,
    tensors_of,
    value_of,
)
from exportslim.graph.sizes import Shape, Size
from exportslim.lowering.kernels import limits
from exportslim.lowering.kernels.limits import Given
from exportslim.lowering.legalize.rules.registry import Operands, RuleKind, legalizes
from exportslim.lowering.legalize.rules.repairs import by_name
from exportslim.lowering.legalize.rules.tensors import constant, selection
from exportslim.lowering.sizes.bounds import planned_size
from exportslim.ops import effects
from exportslim.ops.families import PERMUTES, SLICES, is_reshape

aten = torch.ops.aten

_NONZERO = (aten.nonzero.default, aten.argwhere.default, aten.nonzero_numpy.default, aten.where.default)


def _flat_positions(editor: Editor, call: Node) -> Operands | None:
    """Select the positions of the set elements, under the symbol that the call gave their number."""
    builder, x, example = Builder(editor, call), source_of(call), tensors_of(call)[0]
    if not effects.binds_a_symbol(call) or not rank_of(x):
        return None
    count = sizes.product(shape_of(x))
    mask = builder.reshape(builder.call(aten.ne.Scalar, x, 0), [count])
    every = builder.call(aten.arange.start_step, 0, count)
    positions = builder.select(every, mask, editor.blank(example, example.shape[:1]))
    return (positions, list(map(builder.size, shape_of(x)[1:])), is_tensor(call)), {}


@legalizes(*_NONZERO, kind=RuleKind.STRIDES, operands=_flat_positions)
def nonzero(positions: Tensor, inner_sizes: Shape, as_matrix: bool) -> Any:
    """Unravel flat positions. The kernel writes by rows, but export records a result that lies by columns."""
    columns: list[Tensor] = []
    for size in reversed(inner_sizes):
        columns.insert(0, aten.remainder.Scalar(positions, size))
        positions = aten.div.Scalar_mode(positions, size, rounding_mode="floor")
    columns.insert(0, positions)
    if not as_matrix:
        return columns
    # On ExecuTorch 1.4, cat drops operands that are empty, so the columns are put side by side by a sum.
    units = constant(lambda: torch.eye(len(columns), dtype=torch.int64))
    return functools.reduce(torch.add, [x.reshape(-1, 1) * units[at] for at, x in enumerate(columns)])


def _from_start(index: Any, extent: Size) -> Any:
    """Return a position that may count from the end as one that does not, without a branch."""
    return index + extent * torch.sym_min(torch.sym_max(-index, 0), 1)


def _positions_in_slice(given: Given, length: Size | None = None) -> Tensor:
    """Return the positions that a slice covers. If they are not ``length`` many, all are out of range."""
    extent, step = given["self"].shape[given["dim"]], given["step"]
    first, last = (
        torch.sym_max(torch.sym_min(_from_start(bound, extent), extent), 0)
        for bound in limits.bounds_of_slice(given)
    )
    count = (torch.sym_max(last - first, 0) + step - 1) // step
    if length is None:
        return torch.arange(count) * step + first
    return torch.arange(length) * step + (first + torch.sym_max(count - length, length - count) * extent)


@legalizes("slice", kind=RuleKind.REPAIR, matches=limits.OPEN_SLICE.is_met_by, operands=by_name)
def open_slice(_: Any, given: Given, length: Size | None = None) -> Tensor:
    return given["self"].index_select(given["dim"], _positions_in_slice(given, length))


def _has_known_length(node: Node) -> bool:
    return limits.OPEN_SLICE.is_met_by(node) and not any(map(sizes.depends_on_data, shape_of(node)))


def _with_length(editor: Editor, node: Node) -> Operands:
    length = Builder(editor, node).size(shape_of(node)[arguments(node)["dim"]])
    return (None, arguments(node), length), {}


# This is a slice whose length the program asserts, as it does where it writes to one.
legalizes("slice", kind=RuleKind.ALWAYS, matches=_has_known_length, operands=_with_length, is_required=True)(
    open_slice
)


@legalizes(
    "slice_scatter",
    kind=RuleKind.ALWAYS,
    matches=limits.OPEN_SLICE.is_met_by,
    operands=by_name,
    is_required=True,
)
def open_slice_scatter(_: Any, given: Given) -> Tensor:
    x, values, dim = given["self"], given["src"], given["dim"] % given["self"].dim()
    indices = [*[None] * dim, _positions_in_slice(given, values.shape[dim])]
    return aten.index_put.default(x, indices, values.to(x.dtype))


@legalizes("select", kind=RuleKind.ALWAYS, matches=limits.OPEN_SIGN.is_met_by, is_required=True)
def open_select(x: Tensor, dim: int, index: Size) -> Tensor:
    return x.index_select(dim, torch.full([1], _from_start(index, x.shape[dim]))).squeeze(dim)


def _writes_where_data_says(node: Node) -> bool:
    return sizes.depends_on_data(value_of(arguments(node)["index"]))


@legalizes(
    aten.select_scatter.default, kind=RuleKind.ALWAYS, matches=_writes_where_data_says, is_required=True
)
def select_scatter(x: Tensor, values: Tensor, dim: int, index: Size) -> Tensor:
    """Write by ``index_put``, which wraps and checks its index. Torch's decomposition does neither."""
    indices = [*[None] * (dim % x.dim()), torch.full([1], index)]
    return aten.index_put.default(x, indices, values.unsqueeze(dim).to(x.dtype))


def _axis_searched(positions: Node) -> Size | None:
    """Return the length of the axis that a search such as ``topk`` found these positions in, if one did."""
    while is_reshape(positions) or name_of(positions) in {*PERMUTES, *SLICES, "clone"}:
        positions = source_of(positions)
    search = source_of(positions) if is_getitem(positions) and index_of(positions) == 1 else positions
    if name_of(search) not in (("argmax", "argmin") if search is positions else ("topk", "max", "min")):
        return None
    shape, dim = shape_of(source_of(search)), arguments(search)["dim"]
    return sizes.product(shape) if dim is None or not shape else shape[dim]


def _with_most_bins(editor: Editor, node: Node) -> Operands | None:
    (length,), (x, weights, fewest) = shape_of(node), arguments(node).values()
    most = planned_size(length)
    if most is None and (searched := _axis_searched(x)) is not None:
        most = planned_size(torch.sym_max(searched, value_of(fewest)))
    return None if most is None else ((x, weights, fewest, most, sizes.is_static(length)), {})


@legalizes(aten.bincount.default, operands=_with_most_bins)
def bincount(x: Tensor, weights: Tensor | None, fewest: Size, most: int, is_static: bool) -> Any:
    """Count into as many bins as there can be. The scatter fails on a value that has no bin."""
    x = x.long()
    totals = counts = x.new_zeros(most).scatter_add(0, x, torch.ones_like(x))
    if weights is not None:
        weights = weights if weights.dtype is torch.float32 else weights.double()
        totals = weights.new_zeros(most).scatter_add(0, x, weights)
    is_reached = counts.cumsum(0) - counts < x.shape[0]
    return totals if is_static else selection(totals, is_reached | (torch.arange(most) < fewest))
