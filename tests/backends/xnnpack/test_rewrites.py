import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import exportslim
from tests.kit import Model, export, needs_executorch, optimized, randn, unchanged

pytestmark = needs_executorch


def with_random_weights(layer):
    for parameter in layer.parameters():
        parameter.data.uniform_(0.5, 2)
    return Model(lambda m, x: m.layer(x), layer=layer)


def delegated(model, x, by, **options):
    """The pass rewrites the edge program, and ExecuTorch's partitioner then takes all of it at once."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    rewrite = optimized(model, x, dialect="edge", target="xnnpack-stock", by=by, **options)
    program = export(model, x, **options)
    lowered = exportslim.lower(program, partitioner=XnnpackPartitioner())
    exportslim.verify(program, lowered)
    assert lowered.report.lowering.partitions == 1
    assert not lowered.report.lowering.undelegated
    return rewrite


@pytest.mark.parametrize(
    "layer",
    [
        nn.LayerNorm(6),
        nn.LayerNorm((5, 6), bias=False),
        nn.GroupNorm(2, 4),
        nn.RMSNorm(6),
    ],
    ids=repr,
)
def test_a_norm_runs_in_the_delegate(layer):
    delegated(with_random_weights(layer), randn(2, 4, 5, 6) + 3, by="norms")


def test_a_norm_takes_any_number_of_rows():
    delegated(
        with_random_weights(nn.LayerNorm(6)), randn(1, 5, 6), by="norms", dynamic=[{1: Dim("rows", max=40)}]
    )


@pytest.mark.parametrize(
    "body", [lambda x: x.exp().mean((2, 3)), lambda x: x.exp().sum((-2, -1), keepdim=True)]
)
def test_a_reduction_of_the_last_axes_runs_in_the_delegate(body):
    delegated(body, randn(2, 4, 5, 6), by="norms")


@pytest.mark.parametrize("exponent", [3, -2])
def test_a_small_power_is_a_product(exponent):
    assert delegated(lambda x: x**exponent, randn(4, 5).abs() + 0.1, by="arithmetic").count("pow") == 0


@pytest.mark.parametrize("exponent", [1.5, 0.5])
def test_any_other_power_stays(exponent):
    unchanged(lambda x: x**exponent, randn(4, 5).abs(), dialect="edge", target="xnnpack-stock")


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.roll((1, -2), (1, 2)),
        lambda x: x[0] * x[1],
        lambda x: torch.mul(*x.split(2, 1)),
        lambda x: x.softmax(-1)[:, None].softmax(-1).squeeze(1) @ x.mT,
    ],
    ids=["roll", "select", "split", "squeeze"],
)
def test_movement_runs_in_the_delegate(move):
    delegated(lambda x: move(x.softmax(-1)).softmax(-1), randn(2, 4, 6), by="movement")


def test_a_stack_of_one_dimensional_convolutions_keeps_one_shape():
    stack = nn.Sequential(nn.Conv1d(3, 8, 3, 2, 1), nn.GELU(), nn.Conv1d(8, 4, 2, dilation=2))
    rewrite = delegated(with_random_weights(stack), randn(2, 3, 20), by="convolutions")
    assert rewrite.count("view") == 2


@pytest.mark.parametrize(
    ("kernel", "options", "pieces"),
    [
        (7, {"padding": 3}, 3),
        (7, {"stride": 2, "dilation": (2, 1), "padding": (1, 0)}, 3),
        ((6, 5), {"padding": 2}, 2),
        ((1, 31), {"padding": (0, 15)}, 2),
    ],
)
def test_a_large_depthwise_kernel_is_a_sum_of_small_ones(kernel, options, pieces):
    layer = nn.Conv2d(4, 4, kernel, groups=4, **options)
    rewrite = delegated(with_random_weights(layer), randn(1, 4, 17, 18), by="convolutions")
    assert rewrite.count("convolution") == pieces


def test_a_program_that_may_yet_be_quantized_keeps_its_norm():
    unchanged(lambda x: F.layer_norm(x, (6,)), randn(4, 6), dialect="core", target="xnnpack-stock")
