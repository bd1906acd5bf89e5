"""Small steps that several rules share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from exportslim.graph import sizes
from exportslim.graph.sizes import Size
from exportslim.lowering import private
from exportslim.lowering.legalize.rules.registry import Selection
from exportslim.lowering.sizes.bounds import planned_size


def constant(compute: Callable[[], Tensor]) -> Tensor:
    """Return a tensor that is computed now and stored in the file."""
    with private.outside_tracing():
        values = compute().contiguous()
    return torch.ops.aten.lift_fresh_copy.default(values)


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """Return a vector shaped to broadcast along one axis."""
    return vector.reshape(vector.numel(), *[1] * (rank - 1 - dim % rank))


def positions(x: Tensor, dim: int) -> Tensor:
    """Return 0, 1, 2 and so on, shaped to broadcast along an axis of ``x``."""
    return along(torch.arange(x.shape[dim]), dim, x.dim())


def doublings(size: Size) -> list[int] | None:
    """Return the powers of two below the most that a size can be, or None if it has no bound."""
    most = planned_size(size)
    return None if most is None else [1 << power for power in range(max(most - 1, 0).bit_length())]


def part(x: Tensor, dim: int, start: Size, stop: Size | None = None, step: int = 1) -> Tensor:
    return torch.ops.aten.slice.Tensor(x, dim, start, stop, step)


def padded(x: Tensor, dim: int, before: Size, after: Size, value: float = 0) -> Tensor:
    """Return ``x`` with a value added at the ends of one axis. A negative amount cuts."""
    if isinstance(before, int) and isinstance(after, int) and min(before, after) < 0:
        x = part(x, dim, max(-before, 0), after if after < 0 else None)
        before, after = max(before, 0), max(after, 0)
    if isinstance(before, int) and isinstance(after, int) and before == after == 0:
        return x
    return torch.constant_pad_nd(x, [0, 0] * (x.dim() - 1 - dim % x.dim()) + [before, after], value)


def spread(x: Tensor, dim: int, stride: int) -> Tensor:
    """Return ``x`` with ``stride - 1`` zeros between each two elements along an axis."""
    if stride == 1:
        return x
    runs = padded(x.unsqueeze(dim + 1), dim + 1, 0, stride - 1)
    return part(runs.flatten(dim, dim + 1), dim, 0, 1 - stride)


def selection(values: Tensor, mask: Tensor) -> Selection:
    """Return the values where the mask is true. Torch bounds their number only for three values or more."""
    values, mask = (x.reshape(-1) for x in torch.broadcast_tensors(values, mask))
    if sizes.at_most(values.numel(), 2):
        values, mask = padded(values, 0, 0, 3), padded(mask, 0, 0, 3)
    return Selection(values=values, mask=mask)


def per_axis(given: Any, count: int) -> list[Any]:
    """Return an argument such as a stride with one entry for each axis."""
    values = list(given) if isinstance(given, Sequence) else [given]
    return values * count if len(values) == 1 else values


def as_float(x: Tensor) -> Tensor:
    """Return integers in the dtype that a floating-point function gives them."""
    return x if x.is_floating_point() else x.to(torch.get_default_dtype())


def in_common_float(a: Tensor | float, b: Tensor | float) -> list[Tensor]:
    """Return two operands as tensors of the dtype that a floating-point function of them gives."""
    dtype = torch.result_type(a, b)
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    return [x.to(dtype) if isinstance(x, Tensor) else torch.full([], x, dtype=dtype) for x in (a, b)]


def at_least_single(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def same_values(a: Tensor, b: Tensor) -> Tensor:
    """Return where two tensors are equal, with NaN equal to itself."""
    return (a == b) | (a.isnan() & b.isnan()) if a.is_floating_point() else a == b
