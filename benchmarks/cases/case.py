"""A model with its example inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram


@dataclass(frozen=True)
class Case:
    module: nn.Module
    inputs: tuple[Tensor, ...]
    dynamic_shapes: Any = None

    def export(self) -> ExportedProgram:
        module = self.module.eval().requires_grad_(False)
        return torch.export.export(module, self.inputs, dynamic_shapes=self.dynamic_shapes)


class Head(nn.Module):
    """The part of a model's result that an application reads."""

    def __init__(self, model: nn.Module, read: Callable[[Any], Any], **options: Any):
        super().__init__()
        self.model, self.read, self.options = model, read, options

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Any:
        masked = {} if attention_mask is None else {"attention_mask": attention_mask}
        return self.read(self.model(x, **masked, **self.options))


def classifier(model: nn.Module) -> Head:
    return Head(model, lambda result: result.logits)


def encoder(model: nn.Module) -> Head:
    return Head(model, lambda result: result.last_hidden_state)


def next_token(model: nn.Module) -> Head:
    return Head(model, lambda result: result.logits[:, -1], use_cache=False)


def image(side: int = 224) -> tuple[Tensor]:
    return (torch.randn(1, 3, side, side),)


def prompt() -> tuple[Tensor]:
    return (torch.randint(1000, 4000, (1, 128)),)


def padded_text() -> tuple[Tensor, Tensor]:
    """100 tokens in 128 places."""
    return *prompt(), (torch.arange(128) < 100).long().unsqueeze(0)
