"""The KL divergence as the error of a program whose first output is logits, along its last axis."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from exportslim.errors import InputError


def kl_divergence(want: Any, got: Any) -> float:
    """Return the mean over all rows of the divergence of ``got`` from ``want``, in nats."""
    log_p, log_q = (logits_in(outputs).log_softmax(-1, dtype=torch.float32) for outputs in (want, got))
    terms = (log_p.exp() * (log_p - log_q)).masked_fill_(log_p.isneginf(), 0)
    return max(float(terms.sum(-1).mean()), 0)


def logits_in(outputs: Any) -> Tensor:
    leaves: list[Any] = []
    map_aggregate(outputs, leaves.append)
    if not (leaves and isinstance(leaves[0], Tensor) and leaves[0].is_floating_point() and leaves[0].dim()):
        raise InputError("The metric kl_divergence needs logits as the first output. Use another metric.")
    return leaves[0]


def fisher_probe(logits: Tensor, signs: Tensor, calls: int) -> Tensor:
    """Return a random direction, along which a small change has its divergence as its mean square.

    Its covariance is half the Fisher information of each row, which is the divergence's quadratic term.
    """
    probabilities = logits.detach().softmax(-1)
    weighted = probabilities.sqrt().mul_(signs)
    rows = logits.numel() // logits.shape[-1]
    return weighted.sub_(probabilities.mul_(weighted.sum(-1, keepdim=True))).div_(math.sqrt(2 * rows * calls))
