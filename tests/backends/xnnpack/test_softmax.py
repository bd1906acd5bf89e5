import pytest
import torch
from torch import nn

import exportslim
from tests.kit import Model, export, needs_executorch, optimized, randn

pytestmark = needs_executorch


@pytest.mark.parametrize(
    "between",
    [lambda y: y, lambda y: torch.mul(*y.split(3, 1)), lambda y: y.transpose(1, 2)],
    ids=["nothing", "a split", "a permute"],
)
def test_a_softmax_after_a_convolution_normalizes_its_own_axis(between):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    model = Model(lambda m, x: between(m.conv(x)).softmax(-1), conv=nn.Conv2d(2, 6, 1))
    program = export(model, randn(2, 2, 4, 5))
    lowered = exportslim.lower(program, partitioner=XnnpackPartitioner(), disable=["softmax"])
    exportslim.verify(program, lowered)
    assert not lowered.report.lowering.undelegated


@pytest.mark.parametrize("target", ["xnnpack", "xnnpack-stock"])
def test_an_optimized_program_is_right_under_stock_lowering(target):
    from exportslim.lowering.stock import lower_stock
    from exportslim.runtime import LoadedMethod

    def body(m, x):
        return m.conv(x).softmax(1).permute(0, 2, 3, 1) if "stock" in target else m.conv(x).softmax(-1)

    model = Model(body, conv=nn.Conv2d(2, 6, 1))
    x = randn(2, 2, 4, 5)
    slim = optimized(model, x, target=target, by="softmax").after
    torch.testing.assert_close(LoadedMethod(lower_stock(slim))(x)[0], model(x))
