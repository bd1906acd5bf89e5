"""The names that the text of a random program may use."""

import enum
import math

import torch
import torch.ao.quantization.fx._decomposed  # noqa: F401 (defines the quantized operators)
from torch import nn

Q = torch.ops.quantized_decomposed
# For each call, the values of the dynamic sizes. They are equal in the example, to tempt a pass.
SIZES = ({"n": 6, "k": 6}, {"n": 4, "k": 7}, {"n": 9, "k": 4})
_SPECIALS = torch.tensor([math.nan, math.inf, -math.inf, -0.0, 0.0])


class Precision(enum.IntEnum):
    """How much of a value every correct compiler must keep. It prints as its name."""

    RANDOM = enum.auto()  # only where the random generator is torch's, and then up to rounding
    ROUNDED = enum.auto()
    UNSIGNED = enum.auto()  # all but the sign of a zero, which sums and maxima leave to the kernel
    BITWISE = enum.auto()

    def __repr__(self):
        return self.name


def data(seed, shape, dtype=torch.float32, most=8):
    """Small multiples of a quarter, whose sums and products are exact in any order. Zeros have both signs."""
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(-most, most + 1, shape, generator=generator)
    if dtype is torch.bool:
        return codes > -3
    signs = torch.randint(2, shape, generator=generator) * 2.0 - 1
    return (codes / 4 * signs if dtype.is_floating_point else codes).to(dtype)


def with_specials(x, is_wanted):
    """The tensor with NaN, both infinities and both zeros in a few places."""
    generator = torch.Generator().manual_seed(x.numel())
    if is_wanted and x.is_floating_point():
        places = torch.randperm(x.numel(), generator=generator)[: min(1 + x.numel() // 8, len(_SPECIALS))]
        chosen = _SPECIALS[torch.randperm(len(_SPECIALS), generator=generator)[: len(places)]]
        x.view(-1)[places] = chosen.to(x.dtype)
    return x


def layer(seed, module):
    """The module, ready for inference, with weights such as ``data`` gives."""
    for offset, (name, tensor) in enumerate(module.state_dict().items()):
        if tensor.is_floating_point():
            values = data(seed + offset, tensor.shape, tensor.dtype, most=4)
            tensor.copy_(values.abs() if name.endswith("running_var") else values)
    return module.eval().requires_grad_(False)


def weight(seed, shape, dtype=torch.float32):
    return nn.Parameter(data(seed, shape, dtype, most=4), requires_grad=False)


def positions(seed, shape, extent):
    return data(seed, shape, torch.int64, most=1000) % max(extent, 1)  # torch refuses an empty table


def distinct_positions(seed, shape, extent):
    """No two are equal, since two writes to one place have no set order."""
    order = torch.randperm(extent, generator=torch.Generator().manual_seed(seed))
    return order[: math.prod(shape)].reshape(shape).clone()


def additive(mask):
    return torch.where(mask, 0.0, -math.inf)


def fresh(x):
    return x.clone(memory_format=torch.contiguous_format)


def scope_of(call, is_last):
    """What the text of an input may use. Special values come last, since state would keep them."""
    return {"seed": 100 * call, "is_last": is_last, **SIZES[call]}


def namespace():
    # The operators behind torch.cond and its kin give the same graphs, and need no compiler.
    flow = {
        name: getattr(torch.ops.higher_order, name) for name in ("cond", "map_impl", "scan", "while_loop")
    }
    makers = (data, with_specials, weight, layer, positions, distinct_positions, additive, fresh)
    modules = {"torch": torch, "nn": nn, "F": nn.functional, "Q": Q, "math": math, "inf": math.inf}
    return flow | {maker.__name__: maker for maker in makers} | modules | dict(Precision.__members__)
