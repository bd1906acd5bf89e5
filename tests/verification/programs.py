"""Small programs from lambdas, and pairs of them that differ on purpose."""

import copy

import torch

import exportslim
from tests import kit


class Model(kit.Model):
    """With one input, which has a name for messages to show."""

    def forward(self, x):
        return self.body(self, x)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def export(body, x=None, dims=None, **parts):
    example = randn(3, 4) if x is None else x.clone()
    return torch.export.export(
        Model(body, **copy.deepcopy(parts)), (example,), dynamic_shapes=dims and (dims,)
    )


def verify_pair(first, second, x=None, dims=None, **parts):
    return exportslim.verify(export(first, x, dims, **parts), export(second, x, dims, **parts))
