"""What ``optimize`` assumes of ExecuTorch's own partitioner, against that partitioner."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exportslim
from exportslim.backends.xnnpack import stock
from exportslim.ops.work import work_of
from tests.kit import Model, calls, export, randn, weight
from tests.lowering.running import assert_runs_like

exir = pytest.importorskip("executorch.exir")

UNARY = "abs ceil floor neg square exp log sin cos sqrt rsqrt sigmoid tanh relu relu6 hardtanh elu gelu"
UNARY += " hardswish hardsigmoid leaky_relu silu"
BINARY = "add sub mul div maximum minimum matmul"


def everything(m, x, y):
    functions = [getattr(F, name, None) or getattr(torch, name) for name in UNARY.split()]
    return [
        *(function(x) for function in functions),
        *(getattr(torch, name)(x, y) for name in BINARY.split()),
        *(layer(x) for layer in m.layers),
        *(x.clamp(-1, 1), x.mean((-2, -1), keepdim=True), x.softmax(-1), x.permute(0, 2, 3, 1)),
        *(torch.cat([x, y], 1), x[:, 1:], F.pad(x, [1, 1])),
    ]


def test_the_partitioner_takes_each_call_that_the_costs_count_on():
    layers = [
        nn.Linear(6, 2),
        nn.Conv2d(4, 2, 3),
        nn.ConvTranspose2d(4, 2, 3),
        nn.BatchNorm2d(4),
        nn.PReLU(4),
    ]
    layers += [nn.MaxPool2d(2), nn.AvgPool2d(2, count_include_pad=False), nn.AdaptiveAvgPool2d(1)]
    layers += [nn.Upsample(scale_factor=2, mode="bilinear"), nn.AvgPool2d(3, 1, 1), nn.MaxPool2d(2, 3)]
    program = export(Model(everything, layers=nn.ModuleList(layers)), randn(1, 4, 6, 6), randn(1, 4, 6, 6))
    refused = [work.operator for work in map(work_of, calls(program)) if not stock.is_taken_by_stock(work)]
    edge = exir.to_edge_transform_and_lower(program, partitioner=stock.partitioners(program))
    left = [work.operator for node in calls(edge.exported_program()) if (work := work_of(node))]
    left = [name for name in left if name not in ("expand", "_to_copy")]  # no-ops, which `lower` removes
    assert sorted(name.removesuffix("_with_indices") for name in left) == sorted(refused), (left, refused)


TEMPTING = {
    "a square linear in Core ATen": (nn.Linear(8, 8), (3, 8), "core"),
    "addmm with factors": (
        Model(lambda m, x: torch.addmm(m.b, x, m.w.t() * 2, beta=2, alpha=0.5), w=weight(5, 4), b=weight(5)),
        (3, 4),
        "aten",
    ),
    "linear on seven axes": (
        Model(lambda m, x: F.linear(x, m.w * 2), w=weight(5, 4)),
        (2, 1, 2, 1, 2, 2, 4),
        "aten",
    ),
    "two clamps with a copy between": (
        Model(lambda m, x: F.hardtanh(m.layer(x).relu().clone(), -1, 0.5), layer=nn.Linear(8, 8)),
        (3, 8),
        "aten",
    ),
}


@pytest.mark.parametrize("name", TEMPTING)
def test_no_rewrite_hands_the_partitioner_a_call_that_it_gets_wrong(name):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    from exportslim.lowering.stock import lower_stock

    model, shape, dialect = TEMPTING[name]
    program = export(model, x := randn(*shape), dialect=dialect)
    assert_runs_like(model, lower_stock(exportslim.optimize(program, "xnnpack").program), [(x,)])
    assert_runs_like(model, exportslim.lower(program, partitioner=XnnpackPartitioner()).buffer, [(x,)])
