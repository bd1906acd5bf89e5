"""Models with control flow. Each is written once, against operators that are either torch's or unrolled."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

# torch has no public name for these two. tests/benchmarks notices if they move.
from torch._higher_order_ops import map as map_
from torch._higher_order_ops import scan

from benchmarks.cases.case import Case

_WIDTH, _VOCABULARY, _TOKENS, _MAX_TOKENS = 256, 512, 12, 32


@dataclass(frozen=True)
class Operators:
    cond: Callable[..., Any]
    map: Callable[..., Any]
    scan: Callable[..., Any]
    while_loop: Callable[..., Any]


def _unrolled_scan(step: Callable[..., Any], carry: Any, xs: Tensor) -> tuple[Any, Tensor]:
    results = []
    for x in xs:
        carry, result = step(carry, x)
        results.append(result)
    return carry, torch.stack(results)


def _unrolled_while(_: object, step: Callable[..., Any], carries: tuple) -> tuple:
    for _trip in range(_TOKENS):
        carries = step(*carries)
    return carries


REAL = Operators(torch.cond, map_, scan, torch.while_loop)
# The work that the example inputs lead to, with no control flow left.
FLAT = Operators(
    cond=lambda _, taken, __, operands: taken(*operands),
    map=lambda body, xs: torch.stack([body(x) for x in xs]),
    scan=_unrolled_scan,
    while_loop=_unrolled_while,
)


class Model(nn.Module):
    def __init__(self, run: Callable[..., Any], **parts: nn.Module):
        super().__init__()
        self.run, self.parts = run, nn.ModuleDict(parts)

    def forward(self, *inputs: Tensor) -> Any:
        return self.run(*inputs, **self.parts)


def _linear(outputs: int = _WIDTH) -> nn.Module:
    return nn.Linear(_WIDTH, outputs)


def _mlp() -> nn.Module:
    return nn.Sequential(_linear(2 * _WIDTH), nn.ReLU(), nn.Linear(2 * _WIDTH, _WIDTH))


def cond_experts(flow: Operators) -> Case:
    def run(x: Tensor, stem: nn.Module, first: nn.Module, second: nn.Module) -> Tensor:
        return flow.cond(x.sum() > 0, lambda h: first(h), lambda h: second(h), (stem(x),))

    return Case(Model(run, stem=_linear(), first=_mlp(), second=_mlp()), (torch.rand(8, _WIDTH),))


def cond_early_exit(flow: Operators) -> Case:
    def run(x: Tensor, stem: nn.Module, deep: nn.Module, head: nn.Module) -> Tensor:
        return flow.cond(x.sum() > 0, lambda h: head(stem(deep(h))), lambda h: head(h), (stem(x),))

    return Case(Model(run, stem=_linear(), deep=_mlp(), head=_linear()), (torch.rand(8, _WIDTH),))


def cond_conv(flow: Operators) -> Case:
    def run(x: Tensor, heavy: nn.Module, light: nn.Module) -> Tensor:
        return flow.cond(x[0, 0].sum() > 0, lambda h: heavy(h), lambda h: light(h), (x,))

    widen, narrow = nn.Conv2d(16, 32, 3, padding=1), nn.Conv2d(32, 16, 3, padding=1)
    heavy = nn.Sequential(widen, nn.BatchNorm2d(32), nn.ReLU(), narrow)
    return Case(Model(run, heavy=heavy, light=nn.Conv2d(16, 16, 1)), (torch.rand(1, 16, 32, 32),))


def scan_lstm(flow: Operators) -> Case:
    def run(hidden: Tensor, memory: Tensor, xs: Tensor, cell: nn.Module) -> Any:
        def step(state: tuple[Tensor, Tensor], x: Tensor) -> Any:
            state = cell(x, state)
            return state, state[0].clone()

        return flow.scan(step, (hidden, memory), xs)

    inputs = torch.randn(1, _WIDTH), torch.randn(1, _WIDTH), torch.randn(16, 1, _WIDTH)
    return Case(Model(run, cell=nn.LSTMCell(_WIDTH, _WIDTH)), inputs)


def scan_stacked_layers(flow: Operators) -> Case:
    def step(h: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        h = nn.functional.linear(h, weight).tanh()
        return h, h.sum()

    def run(x: Tensor, weights: nn.ParameterList) -> Tensor:
        # Flat, each weight is a parameter of its own, as in a model that was never stacked.
        return flow.scan(step, x, weights if flow is FLAT else weights[0])[0]

    stacked = torch.randn(6, _WIDTH, _WIDTH) / _WIDTH**0.5
    weights = nn.ParameterList([layer.clone() for layer in stacked] if flow is FLAT else [stacked])
    return Case(Model(run, weights=weights), (torch.randn(4, _WIDTH),))


def map_mlp(flow: Operators) -> Case:
    def run(xs: Tensor, mlp: nn.Module) -> Tensor:
        return flow.map(lambda x: mlp(x), xs)

    return Case(Model(run, mlp=_mlp()), (torch.randn(8, 4, _WIDTH),))


def while_greedy_decoder(flow: Operators) -> Case:
    def run(hidden: Tensor, count: Tensor, embed: nn.Module, recur: nn.Module, head: nn.Module) -> Any:
        def step(done: Tensor, token: Tensor, state: Tensor, text: Tensor) -> tuple[Tensor, ...]:
            state = torch.tanh(embed(token) + recur(state))
            token = head(state).argmax(dim=-1)
            return done + 1, token, state, torch.where(torch.arange(_MAX_TOKENS) == done, token, text)

        start = torch.zeros_like(count), count.new_ones(1), hidden.clone(), count.new_zeros(_MAX_TOKENS)
        return flow.while_loop(lambda done, *_: done < count, step, start)[2:]

    model = Model(run, embed=nn.Embedding(_VOCABULARY, _WIDTH), recur=_linear(), head=_linear(_VOCABULARY))
    return Case(model, (torch.randn(1, _WIDTH), torch.tensor(_TOKENS)))


_BRANCHES = (cond_experts, cond_early_exit, cond_conv)
_LOOPS = (scan_lstm, scan_stacked_layers, map_mlp, while_greedy_decoder)
CONTROL_FLOW: dict[str, Callable[[Operators], Case]] = {f.__name__: f for f in (*_BRANCHES, *_LOOPS)}
