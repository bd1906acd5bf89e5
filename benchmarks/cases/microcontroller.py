"""Models of the size that runs on an Ethos-U, with random weights."""

from collections.abc import Callable

import torch
import torchvision
from torch import Tensor, nn

from benchmarks.cases.architectures import Focus
from benchmarks.cases.case import Case, image


def focus_stem() -> Case:
    layers = nn.Conv2d(12, 16, 3, 1, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()
    return Case(nn.Sequential(Focus(), *layers), image(96))


def focus_depthwise() -> Case:
    """The convolution cannot take the space to depth, so the choice is between slices and a permute."""
    layers = nn.Conv2d(12, 12, 3, 1, 1, groups=12), nn.ReLU(), nn.Conv2d(12, 32, 1), nn.ReLU()
    return Case(nn.Sequential(Focus(), *layers), image(96))


def shuffle_stage() -> Case:
    stage = torchvision.models.shufflenet_v2_x0_5().stage2
    return Case(nn.Sequential(stage, nn.Conv2d(48, 48, 1)), (torch.randn(1, 24, 24, 24),))


class _Block(nn.Module):
    def __init__(self, width: int, heads: int):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.projections = nn.ModuleList(nn.Linear(width, width) for _ in "qkv")
        self.mix = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        normed, by_head = self.norm(x), (*x.shape[:2], self.heads, -1)
        q, k, v = (project(normed).view(by_head).transpose(1, 2) for project in self.projections)
        weights = torch.softmax(q @ k.transpose(2, 3) * k.shape[-1] ** -0.5, dim=-1)
        x = x + self.mix((weights @ v).transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class _Classifier(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.encoder = nn.Sequential(_Block(width, 2), _Block(width, 2), nn.LayerNorm(width))
        self.head = nn.Linear(width, 10)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(tokens)[:, 0])


def class_token_2l() -> Case:
    return Case(_Classifier(128), (torch.randn(1, 64, 128),))


def mobilenet_v2_stem() -> Case:
    """The first four blocks, which have no movement to remove."""
    return Case(torchvision.models.mobilenet_v2(width_mult=0.35).features[:5], image(96))


MICROCONTROLLER: dict[str, Callable[[], Case]] = {
    build.__name__: build
    for build in (focus_stem, focus_depthwise, shuffle_stage, class_token_2l, mobilenet_v2_stem)
}
