"""Steps that write in place, or draw random numbers. Bodies of control flow may do neither."""

import torch

from tests.fuzz.steps import step
from tests.fuzz.steps.movement import cut, permute, reshape
from tests.fuzz.writer import is_static, require


def _write(w, target):
    require(not w.depth and target.writable and target.dtype == torch.float32)
    way = w.pick(["add_(1)", "relu_()", "mul_(2)", "copy_({})", "add_({})", "zero_()", "clamp_(-1, 1)"])
    if "{}" in way:
        source = w.operand(w.broadcasting(target.shape))
        require(source.exact)
        way = way.format(f"{source}.clone()" if source.shares_memory_with(target) else source)
    w.do(f"{target}.{way}")


@step(2)
def write(w):
    x = w.value(lambda x: x.writable)
    _write(w, w.pick([cut, permute, reshape])(w, x) if w.chance(2) else x)
    w.let(f"{x} + 1" if w.chance(2) else f"{x}.clone()")


@step(1)
def write_a_buffer(w):
    x = w.floats()
    require(not w.depth and x.exact and is_static(*x.shape))
    buffer = w.stored(f"data(7, {x.shape})", writable=True)
    if w.chance(2):
        w.let(w.pick([f"{buffer}.clone()", f"{buffer} * 2"]))
    if w.chance(2):
        _write(w, cut(w, buffer))
    else:
        w.do(f"{buffer}.{w.pick(['copy_', 'add_'])}({x})")
    w.let(w.pick([f"{buffer} * 2", f"{buffer}.clone()", f"{buffer}.flatten()"]))


@step(1)
def draw(w):
    x = w.floats()
    require(not w.depth)
    ways = [f"{x} + torch.rand_like({x})", f"F.dropout({x}, 0.5)", f"{x} * torch.rand({x.shape})"]
    w.let(w.pick(ways), rounds=True)
