"""Distributions from ``rand`` and ``randn``. The runtime's generator is its own, so draws differ."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from exportslim.graph.sizes import Size
from exportslim.lowering.legalize.rules.registry import legalizes

aten = torch.ops.aten


def _exponential(shape: Sequence[Size]) -> Tensor:
    return -(-torch.rand(shape, dtype=torch.float64)).log1p()


@legalizes(aten.rand_like.default)
def rand_like(x: Tensor, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.rand(x.shape, dtype=dtype or x.dtype)


@legalizes(aten.randn_like.default)
def randn_like(x: Tensor, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.randn(x.shape, dtype=dtype or x.dtype)


@legalizes(aten.uniform.default)
def uniform(x: Tensor, low: float = 0, high: float = 1, **_: Any) -> Tensor:
    return rand_like(x) * (high - low) + low


@legalizes(aten.normal_functional.default)
def normal_like(x: Tensor, mean: float = 0, std: float = 1, **_: Any) -> Tensor:
    return randn_like(x) * std + mean


@legalizes(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
def normal(mean: Tensor | float, std: Tensor | float = 1, **_: Any) -> Tensor:
    like: Any = mean + std
    return randn_like(like) * std + mean


@legalizes(aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli(x: Tensor, chance: Tensor | float | None = None, **_: Any) -> Tensor:
    return (torch.rand(x.shape) < (x if chance is None else chance)).to(x.dtype)


@legalizes(aten.exponential.default)
def exponential(x: Tensor, rate: float = 1, **_: Any) -> Tensor:
    return (_exponential(x.shape) / rate).to(x.dtype)


@legalizes(aten.randint.low)
def randint(
    low: Size, high: Size, shape: Sequence[Size], *, dtype: torch.dtype | None = None, **_: Any
) -> Tensor:
    return ((torch.rand(shape, dtype=torch.float64) * (high - low)).long() + low).to(dtype or torch.int64)


@legalizes(aten.randint.default)
def randint_from_zero(high: Size, shape: Sequence[Size], **options: Any) -> Tensor:
    return randint(0, high, shape, **options)


@legalizes(aten.randperm.default)
def randperm(count: Size, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.rand([count], dtype=torch.float64).topk(count).indices.to(dtype or torch.int64)


@legalizes(aten.multinomial.default)
def multinomial(weights: Tensor, count: int, replacement: bool = False, **_: Any) -> Tensor:
    """Each category arrives after an exponential time at its weight's rate, and the first are drawn."""
    if not replacement:
        return (weights / _exponential(weights.shape)).topk(count).indices
    rows = weights.unsqueeze(-2)
    return (rows / _exponential([*weights.shape[:-1], count, weights.shape[-1]])).argmax(-1)


@legalizes(aten.rrelu_with_noise_functional.default)
def rrelu(
    x: Tensor, noise: Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False, *_: Any
) -> tuple[Tensor, Tensor]:
    if not training:
        return torch.nn.functional.leaky_relu(x, (low + high) / 2), noise.clone()
    slopes = torch.where(x <= 0, uniform(x, low, high), 1)
    return x * slopes, slopes
