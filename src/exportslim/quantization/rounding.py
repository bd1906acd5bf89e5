"""Rounding weights to integers so that the layer's result changes least.

Columns are rounded one after another, and each column's error is made up for by those still to come,
as far as their inputs are correlated. This is GPTQ, in its LDL form.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from exportslim.backends.quantization import Precision
from exportslim.quantization.statistics import Factors

GROUP_SIZE = 32

_SMALLEST_STEP = 2**-40
_CLIPPINGS = (1, 0.93, 0.86, 0.79)
_WEIGHTS_AT_ONCE = 1 << 21
_COLUMNS_AT_ONCE = 16


@dataclass(frozen=True)
class RoundedWeight:
    """A matrix of int8 codes, and the step of each group of columns as ``[rows, groups]``."""

    codes: Tensor
    steps: Tensor


def limits_of(precision: Precision) -> tuple[int, int]:
    return (-8, 7) if precision is Precision.INT4 else (-127, 127)


def steps_of(matrix: Tensor, precision: Precision) -> Tensor:
    """Return the smallest steps that clip nothing."""
    low, high = limits_of(precision)
    groups = matrix.unflatten(1, (-1, GROUP_SIZE)) if precision is Precision.INT4 else matrix[:, None]
    return torch.maximum(groups.amax(2) / high, groups.amin(2) / low).clamp(min=_SMALLEST_STEP)


def round_weight(
    matrix: Tensor,
    precision: Precision,
    factors: Factors | None,
    scales: Tensor | None = None,
    least_steps: Tensor | None = None,
) -> RoundedWeight:
    """Round ``matrix * scales``, for inputs that are divided by ``scales`` after ``factors`` saw them."""
    rows, columns = matrix.shape
    scales = torch.ones(columns) if scales is None else scales
    least_steps = torch.zeros(rows) if least_steps is None else least_steps
    is_grouped = factors is not None and len(factors.order) > 1
    count = rows if is_grouped else max(_WEIGHTS_AT_ONCE // columns, 1)
    codes, steps = torch.empty(rows, columns, dtype=torch.int8), []
    for part, least, out in zip(*(x.split(count) for x in (matrix, least_steps, codes)), strict=True):
        part = part.float()
        scaled = part * scales
        step = steps_of(scaled, precision).maximum(least[:, None])
        if precision is Precision.INT4:
            importance = torch.ones(columns) if factors is None else factors.variances[0]
            step = _clipped(scaled, step, importance / scales.square())
        grid = step.repeat_interleave(columns // step.shape[1], 1) / scales
        if factors is None:
            out.copy_((part / grid).round().clamp(*limits_of(precision)))
        else:
            out.copy_(_with_compensation(part, grid, factors, limits_of(precision)))
        steps.append(step)
    return RoundedWeight(codes, torch.cat(steps))


def _clipped(matrix: Tensor, steps: Tensor, importance: Tensor) -> Tensor:
    """Return for each group the step with the least weighted error. Kernels hold these in bfloat16."""
    groups, importance = matrix.unflatten(1, (-1, GROUP_SIZE)), importance.view(-1, GROUP_SIZE)
    candidates = torch.stack([(steps * share).bfloat16().float() for share in _CLIPPINGS])
    errors = []
    for step in candidates[..., None]:
        rounded = (groups / step).round_().clamp_(*limits_of(Precision.INT4)).mul_(step)
        errors.append(rounded.sub_(groups).square_().mul_(importance).sum(2))
    return candidates.gather(0, torch.stack(errors).min(0, keepdim=True).indices)[0]


@torch.inference_mode()
def _with_compensation(matrix: Tensor, grid: Tensor, factors: Factors, limits: tuple[int, int]) -> Tensor:
    """Return the codes of weights whose steps are ``grid``. All blocks go through their columns together."""
    groups, blocks, width = factors.order.shape
    order = factors.order.flatten(0, 1)
    each_block = torch.arange(len(order))[:, None]

    def by_column(values: Tensor) -> Tensor:
        return values.reshape(groups, -1, blocks, width).permute(0, 2, 3, 1).flatten(0, 1)[each_block, order]

    weights, grid, lower = by_column(matrix), by_column(grid), factors.lower.flatten(0, 1)
    codes, errors = torch.empty_like(weights), torch.empty_like(weights)
    each_column = list(zip(*(x.split(1, 1) for x in (weights, grid, codes, errors)), strict=True))
    for stop in range(width, 0, -_COLUMNS_AT_ONCE):
        start = max(stop - _COLUMNS_AT_ONCE, 0)
        wanted = weights[:, start:stop].baddbmm(lower[:, stop:, start:stop].mT, errors[:, stop:])
        shares = lower[:, start:stop, start:stop, None].unbind(1)
        # The time goes into the number of calls, so views are made ahead and results go in place.
        steps = zip(each_column[start:stop], wanted.split(1, 1), shares, strict=True)
        for (weight, step, code, error), target, share in reversed(list(steps)):
            torch.div(target, step, out=code).round_().clamp_(*limits)
            wanted.addcmul_(share, torch.addcmul(weight, code, step, value=-1, out=error))
    codes = codes[each_block, order.argsort(1)]
    return codes.unflatten(0, (groups, blocks)).permute(0, 3, 1, 2).reshape(matrix.shape)
