"""Small programs from lambdas, and pairs of them that differ on purpose."""

import copy

import torch
from torch import nn

import exportslim


class Model(nn.Module):
    """``body(self, x)`` as a module. Tensors among the parts become buffers."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in copy.deepcopy(parts).items():
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)

    def forward(self, x):
        return self.body(self, x)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def export(body, x=None, dims=None, **parts):
    example = randn(3, 4) if x is None else x.clone()
    return torch.export.export(Model(body, **parts), (example,), dynamic_shapes=dims and (dims,))


def verify_pair(first, second, x=None, dims=None, **parts):
    return exportslim.verify(export(first, x, dims, **parts), export(second, x, dims, **parts))
