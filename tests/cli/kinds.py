"""Models as people bring them. Each has a slice or a pair of transposes for the optimizer to move.

On the oldest supported torch, ``python -m tests.cli.kinds`` writes ``OLDEST`` again.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import Dim

from tests.verification.programs import Model, randn

OLDEST = Path(__file__).with_name("oldest_torch.pt2")


@dataclass
class Brought:
    module: nn.Module
    args: tuple = field(default_factory=lambda: (randn(3, 4),))
    kwargs: dict = field(default_factory=dict)
    dynamic_shapes: Any = None
    has_example: bool = True

    def export(self):
        program = torch.export.export(self.module, self.args, self.kwargs, dynamic_shapes=self.dynamic_shapes)
        if not self.has_example:
            program.example_inputs = None
        return program


@torch.library.custom_op("exportslim_test::reversed_rows", mutates_args=())
def reversed_rows(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


reversed_rows.register_fake(torch.empty_like)

# With the out variant that ExecuTorch needs to emit it, though no runtime has its kernel.
_LIBRARY = torch.library.Library("exportslim_test", "FRAGMENT")
_LIBRARY.define("twice(Tensor x) -> Tensor")
_LIBRARY.define("twice.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
_LIBRARY.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")


def last_row(m, x):
    return m.linear(x.t().t()).tanh()[-1:]


class Arguments(nn.Module):
    def forward(self, pair, times, *, shift, negate, unused=None):
        y = ((pair["a"].t() + pair["b"][0].t()).t() * times + shift)[1:]
        return {"y": -y if negate else y, "rest": [y + 1]}


def arguments():
    args = ({"a": randn(3, 4), "b": [randn(1, 4)]}, 3)
    return Brought(Arguments(), args, {"shift": randn(4), "negate": True, "unused": None})


def without_example():
    brought = arguments()
    brought.has_example = False
    return brought


def dynamic_without_example():
    model = Model(last_row, linear=nn.Linear(4, 4))
    return Brought(model, dynamic_shapes=({0: Dim("rows", max=16)},), has_example=False)


def float16():
    return Brought(Model(last_row, linear=nn.Linear(4, 4)).half(), (randn(3, 4).half(),))


def bfloat16():
    return Brought(Model(last_row, linear=nn.Linear(4, 4)).bfloat16(), (randn(3, 4).bfloat16(),))


def tied():
    body = lambda m, ids: m.head(m.embed(ids) * m.scale.exp() + m.same_scale)[-1:, :5]
    model = Model(body, embed=nn.Embedding(9, 4), head=nn.Linear(4, 9), scale=randn(4))
    model.head.weight = model.embed.weight
    model.register_buffer("same_scale", model.scale)
    return Brought(model, (torch.tensor([3, 8, 1]),))


def non_persistent():
    def body(m, x):
        m.calls.add_(1)
        return (x * m.table.cos() + m.calls)[-1:]

    model = Model(body)
    model.register_buffer("table", randn(3, 4), persistent=False)
    model.register_buffer("calls", torch.zeros(1), persistent=False)
    return Brought(model)


def requires_grad():
    linear = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    return Brought(Model(last_row, linear=linear).requires_grad_(), (randn(3, 4).requires_grad_(),))


def training_norm():
    return Brought(Model(lambda m, x: m.norm(x.t().t())[-1:], norm=nn.BatchNorm1d(4)).train())


def training_dropout():
    return Brought(Model(lambda m, x: m.drop(x.t().t())[-1:], drop=nn.Dropout()).train())


def custom_operator_with_out_variant():
    return Brought(Model(lambda m, x: torch.ops.exportslim_test.twice(x.t().t()).sin()[-1:]))


def from_the_oldest_torch():
    def body(m, x):
        y = torch.cond(x.sum() > 0, lambda x: m.linear(x), torch.cos, (x,))
        return (y.t().t() + m.calls.add_(1)).tanh()[-1:]

    model = Model(body, linear=nn.Linear(4, 4), calls=torch.zeros(1))
    return Brought(model, dynamic_shapes=({0: Dim("rows", max=16)},))


def custom_operator():
    return Brought(Model(lambda m, x: reversed_rows(x.t().t()).sin()[-1:]))


if __name__ == "__main__":
    oldest = from_the_oldest_torch().export()
    for graph_module in oldest.graph_module.modules():
        for node in graph_module.graph.nodes:
            node.meta.pop("stack_trace", None)  # which holds this machine's paths
    torch.export.save(oldest, OLDEST)
