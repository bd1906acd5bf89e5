"""Mixtures of experts in each form, with layers large enough that ``lower`` routes tokens to them."""

from tests.fuzz.steps import step
from tests.fuzz.writer import is_static, require

_WIDTH = 192


def _gathered(w, x, chosen, weights, count):
    chosen = w.pick([chosen, f"{chosen} - {count}"])  # A negative index counts from the end.
    ways = [
        f"torch.einsum('td,tkdf->tkf', {x}, {weights}[{chosen}])",
        f"torch.einsum('td,tkfd->tf', {x}, {weights}[{chosen}])",
        f"({weights}[({chosen})[:, 0]] @ {x}[..., None])[..., 0]",
        f"{x}[:, None, None] @ {weights}.mT[{chosen}][..., :128]",
    ]
    return w.let(w.pick(ways), rounds=True)


def _grouped(w, x, chosen, weights, count):
    ends = f"({chosen}[:, :1] <= torch.arange({count})).sum(0).int()"
    return w.let(f"F.grouped_mm({x}.contiguous(), {weights}{w.pick(['', '.mT'])}, offs={ends})", rounds=True)


def _looped(w, x, chosen, weights, count):
    out = w.pick([f"torch.zeros_like({x})", f"{x}"])
    mask = w.pick(["{} == {}", f"F.one_hot({{}}, {count}).permute(2, 0, 1)[{{}}]", "{}[:, 0] == {}"])
    activation = w.pick(["", ".relu()", ".abs() * 0.5", ".flip(0)"])  # The last mixes an expert's tokens.
    for expert in w.order(count)[w.number(0, 1) :]:
        turn = f"lambda out, at: out.index_add(0, at, ({x}[at] @ {weights}[{expert}]){activation})"
        out = f"({turn})({out}, torch.where({mask.format(chosen, expert)})[0])"
    return w.let(out, rounds=True)


@step(1)
def routed_experts(w):
    require(not w.depth)
    count, tokens = w.pick([4, 6]), w.pick([1, 3, 7, *w.sizes_equal_in_the_example()[: w.is_dynamic]])
    x = w.operand([tokens, _WIDTH])
    choices = f"positions(seed + {w.number(0, 9)}, [{tokens}, {w.pick([1, 2])}], {count})"
    chosen = w.given(choices, {} if is_static(tokens) else {0: tokens})
    weights = w.stored(f"weight({w.number(0, 9)}, {[count, _WIDTH, _WIDTH]})")
    w.pick([_gathered, _grouped, _looped])(w, x, chosen, weights, count)
