"""Steps that call ``nn`` modules. Their nodes carry module stacks, by which backends find patterns."""

import torch

from tests.fuzz.steps import step
from tests.fuzz.steps.layers import image
from tests.fuzz.steps.movement import divisors
from tests.fuzz.writer import is_static, least, require

_EXACT_ACTIVATIONS = ["ReLU()", "ReLU6()", "Hardtanh(-1, 0.5)", "ReLU(inplace=True)", "LeakyReLU(0.25)"]
_ROUNDED_ACTIVATIONS = ["GELU()", "SiLU()", "Hardswish()", "Sigmoid()", "Tanh()"]


def _call(w, x, layers, suffix="", rounds=False):
    """One module, or a sequence of them, with up to two activations after it."""
    activations = [
        w.pick(w.pick([_EXACT_ACTIVATIONS] * 3 + [_ROUNDED_ACTIVATIONS])) for _ in range(w.number(0, 2))
    ]
    require(x.is_finite or "GELU()" not in activations)  # as for ``F.gelu``
    rounds |= any(activation in _ROUNDED_ACTIVATIONS for activation in activations)
    listed = [f"nn.{layer}" for layer in [*layers, *activations]]
    module = w.module((listed[0] if len(listed) == 1 else f"nn.Sequential({', '.join(listed)})") + suffix)
    y = w.let(f"{module}({x})", rounds)
    return w.let(f"{module}({y})", rounds) if y.shape == x.shape and w.chance(3) else y


def _features(w, rank=None):
    x = w.floats(rank)
    require(x.rank and is_static(x.shape[-1]) and x.shape[-1])
    return x, x.shape[-1]


@step(5)
def perceptron(w):
    x, width = _features(w)
    hidden = w.pick([width, 4, 6, 3])
    layers = [f"Linear({width}, {hidden}, bias={w.chance(2)})"]
    if normalizes := w.chance(3):
        layers.append(w.pick([f"LayerNorm({hidden}, 0.1)", f"RMSNorm({hidden}, 0.1)"]))
    _call(w, x, layers, rounds=normalizes)


@step(6)
def convolution_block(w):
    x = w.floats(5) if w.chance(10) else image(w)
    rank, channels = x.rank - 2, x.shape[1]
    require(is_static(channels) and channels)
    groups = w.pick([1, 1, channels, *divisors(channels)[:1]])
    require(x.is_finite or groups < channels)  # a depthwise kernel spreads a NaN, as the manual says
    filters, kernel = groups * w.number(1, 3), min(w.pick([3, 1, 2]), *map(least, x.shape[2:]))
    window = f"{channels}, {filters}, {kernel}, {w.pick([1, 1, 2])}, {w.pick([kernel // 2, 0])}"
    kind = f"Conv{w.pick(['', '', '', 'Transpose'])}{rank}d"
    layers = [f"{kind}({window}, groups={groups}, bias={w.chance(2)})"]
    norms = [f"BatchNorm{rank}d({filters}, 0.1)"] * 3 + [f"GroupNorm({groups}, {filters}, 0.1)"]
    if normalizes := w.chance(2):
        layers.append(w.pick(norms))
    if w.chance(3):
        layers.append(w.pick([f"PReLU({filters})", f"MaxPool{rank}d(2)", "Upsample(scale_factor=2)"]))
    suffix = ".to(memory_format=torch.channels_last)" if rank == 2 and w.chance(4) else ""
    _call(w, x, layers, suffix, rounds=normalizes)


@step(1)
def half_precision(w):
    """The inputs are so few and small that half precision holds every partial sum."""
    if w.chance(2):
        x, layer = w.input([w.extent(), 6], torch.float16), "Linear(6, 4)"
    else:
        x, layer = w.input([1, 2, 5, w.extent()], torch.float16), "Conv2d(2, 3, 3, padding=1)"
    require(x.is_finite)  # these kernels can drop a NaN, as the manual says
    _call(w, x, [layer], ".half()")


@step(2)
def embedding(w):
    tokens = w.given(f"positions(seed, {[w.number(1, 3), w.number(1, 4)]}, 7)")
    table = w.module(f"nn.Embedding(7, {w.pick([4, 6])}, padding_idx={w.pick([None, 0])})")
    x = w.let(f"{table}({tokens})")
    if w.chance(2):
        w.let(f"F.linear({x}, {table}.weight)")


@step(2)
def sequence_layer(w):
    x, width = _features(w, 3)
    require(x.is_finite and all(tensor.numel() and tensor.abs().max() <= 4 for tensor in x.tensors))
    heads = w.pick([1, *divisors(width)])
    kind = w.pick(["attention", "encoder", "LSTM", "GRU"])
    if kind == "attention":
        module = w.module(f"nn.MultiheadAttention({width}, {heads}, batch_first={w.chance(2)})")
        w.let(f"{module}({x}, {x}, {x}, need_weights={w.chance(2)})[0]", rounds=True)
    elif kind == "encoder":
        options = f"layer_norm_eps=0.1, batch_first=True, norm_first={w.chance(2)}"
        w.let(f"{w.module(f'nn.TransformerEncoderLayer({width}, {heads}, 4, {options})')}({x})", rounds=True)
    else:
        require(is_static(*x.shape) and x.shape[0] <= 3)
        w.let(f"{w.module(f'nn.{kind}({width}, 3)')}({x})[0]", rounds=True)
