"""The names that the text of a random program may use."""

import math

import torch
import torch.ao.quantization.fx._decomposed  # registers the quantized operators
from torch import nn

Q = torch.ops.quantized_decomposed
# For each call, the values of the dynamic sizes. They are equal in the example, to tempt a pass.
SIZES = ({"n": 6, "k": 6}, {"n": 4, "k": 7}, {"n": 9, "k": 4})


def data(seed, shape, dtype=torch.float32, most=8):
    """Small multiples of a quarter, whose sums and products are exact in any order."""
    codes = torch.randint(-most, most + 1, shape, generator=torch.Generator().manual_seed(seed))
    if dtype is torch.bool:
        return codes > -3
    return (codes / 4 if dtype.is_floating_point else codes).to(dtype)


def weight(seed, shape, dtype=torch.float32):
    return nn.Parameter(data(seed, shape, dtype, most=4), requires_grad=False)


def positions(seed, shape, extent):
    return data(seed, shape, torch.int64, most=1000) % max(extent, 1)  # torch refuses an empty table


def additive(mask):
    return torch.where(mask, 0.0, -math.inf)


def fresh(x):
    return x.clone(memory_format=torch.contiguous_format)


def namespace():
    # The operators behind torch.cond and its kin give the same graphs, and need no compiler.
    flow = {
        name: getattr(torch.ops.higher_order, name) for name in ("cond", "map_impl", "scan", "while_loop")
    }
    helpers = {helper.__name__: helper for helper in (data, weight, positions, additive, fresh)}
    modules = {"torch": torch, "F": nn.functional, "Q": Q, "inf": math.inf}
    return flow | helpers | modules
