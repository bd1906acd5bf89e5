"""``exportslim demo``: the main job, on a vision transformer of ViT-Tiny's shape with random weights."""

from argparse import Namespace

import torch
from torch import Tensor, nn

from exportslim.cli.bench import bench
from exportslim.cli.screen import Screen

_IMAGE, _PATCH, _WIDTH, _HEADS, _CLASSES = 224, 16, 192, 3, 1000


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.project = nn.Linear(_WIDTH, _WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        attended = nn.functional.scaled_dot_product_attention(query, key, value)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class VisionTransformer(nn.Module):
    def __init__(self, layers: int):
        super().__init__()
        self.patches = nn.Conv2d(3, _WIDTH, _PATCH, stride=_PATCH)
        self.class_token = nn.Parameter(torch.randn(1, 1, _WIDTH) * 0.02)
        self.positions = nn.Parameter(torch.randn(1, (_IMAGE // _PATCH) ** 2 + 1, _WIDTH) * 0.02)
        self.blocks = nn.Sequential(*(Block() for _ in range(layers)))
        self.norm = nn.LayerNorm(_WIDTH)
        self.head = nn.Linear(_WIDTH, _CLASSES)

    def forward(self, image: Tensor) -> Tensor:
        patches = self.patches(image).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.class_token.expand(image.shape[0], -1, -1), patches], dim=1)
        return self.head(self.norm(self.blocks(tokens + self.positions))[:, 0])


def run(options: Namespace, screen: Screen) -> None:
    with screen.step(f"Exporting a vision transformer of depth {options.layers}"):
        torch.manual_seed(0)
        model = VisionTransformer(options.layers).eval()
        program = torch.export.export(model, (torch.randn(1, 3, _IMAGE, _IMAGE),))
    bench(program, options, screen)
