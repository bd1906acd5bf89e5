"""The attention kernel of eager's CPU, for a program that reads its second result too."""

import math
from typing import Any

import torch
from torch import Tensor

from exportslim.lowering.legalize.rules.registry import RuleKind, legalizes
from exportslim.lowering.legalize.rules.tensors import at_least_single


@legalizes("aten::_scaled_dot_product_flash_attention_for_cpu", kind=RuleKind.FALLBACK)
def with_log_of_sums(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    """Torch's decomposition gives the weights in the place of each row's ``logsumexp``."""
    if dropout_p:
        return NotImplemented
    key, value = (at_least_single(x).repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = at_least_single(query) @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if attn_mask is None else scores + attn_mask
    if is_causal:
        is_seen = torch.arange(key.shape[2]) <= torch.arange(query.shape[2])[:, None]
        scores = torch.where(is_seen, scores, -math.inf)
    logs = scores.logsumexp(-1)
    logs = torch.where(logs == -math.inf, 0, logs)  # A row that sees no key gives zeros.
    return ((scores - logs[..., None]).exp() @ value).to(query.dtype), logs
