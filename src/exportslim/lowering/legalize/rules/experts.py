"""Grouped matrix products that ``lowering/experts/`` leaves. Every group's product is computed in full."""

from typing import Any

import torch
from torch import Tensor

from exportslim.lowering.legalize.rules.registry import RuleKind, legalizes

GROUPED_PRODUCTS = ("_grouped_mm", "transformers::grouped_mm_fallback")


# The rule is early because the operator refuses most strides, which would hold back the optimizer.
@legalizes(*GROUPED_PRODUCTS, kind=RuleKind.EARLY)
def grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: None = None, out_dtype: torch.dtype | None = None
) -> Any:
    """``offs`` has each group's end along the axis that is split. What lies past the last end is zero."""
    if bias is not None or out_dtype not in (None, a.dtype):
        return NotImplemented
    if offs is None:
        return a @ b
    if a.dim() == 3:
        return grouped_mm(b.mT, a.mT, offs).mT
    groups, places = offs.shape[0], torch.arange(a.shape[0] if b.dim() == 3 else a.shape[1])
    group = (places[:, None] >= offs).sum(1)
    if b.dim() == 2:  # The sum is split. Both factors are masked, so that a NaN stays within its group.
        is_member = group == torch.arange(groups)[:, None]
        return torch.where(is_member[:, None, :], a, 0) @ torch.where(is_member[:, :, None], b, 0)
    products = torch.bmm(a.expand(groups, -1, -1), b).flatten(0, 1)
    rows = products.index_select(0, group.clamp(max=groups - 1) * a.shape[0] + places)
    return torch.where(group[:, None] < groups, rows, 0)
