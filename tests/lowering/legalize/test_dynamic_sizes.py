"""Sizes that depend on data, and arithmetic on dynamic sizes."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import exportslim
from tests.kit import Model, export, randn
from tests.lowering.running import lower_and_check

pytest.importorskip("executorch")


def routes():
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    return {"own delegate": {}, "partitioner": {"partitioner": XnnpackPartitioner()}}


@pytest.mark.parametrize("route", ["own delegate", "partitioner"])
def test_nonzero_gives_each_position_in_its_row(route):
    body = lambda m, x: (x.relu().nonzero(), (x > 0).nonzero().t() * 2, *torch.where(x > 0.5))
    lower_and_check(Model(body), [(randn(2, 3, 4),), (-torch.ones(2, 3, 4),)], **routes()[route])


def test_a_size_that_depends_on_data_may_be_on_any_axis_and_may_be_zero():
    body = lambda m, x: (x[:, x[0] > 0].cumsum(0), x[x[:, 0] > 0].t() * 2, torch.argwhere(x > 0))
    calls = [(randn(5, 40),), (-torch.ones(4, 40),), (torch.ones(6, 40),)]
    lower_and_check(Model(body), calls, dynamic=[{0: Dim("rows", max=6)}])


@pytest.mark.parametrize("route", ["own delegate", "partitioner"])
def test_a_dynamic_size_may_be_raised_to_a_power(route):
    def body(m, x):
        width = x.shape[-1]
        return x * width**-0.5 + width**2, F.scaled_dot_product_attention(x, x, x)

    calls = [(randn(1, 3, size),) for size in (4, 9)]
    lower_and_check(Model(body), calls, dynamic=[{2: Dim("width", max=9)}], **routes()[route])


def test_a_cast_of_bits_after_a_permute_is_named_and_does_not_fail():
    program = export(lambda x: x.permute(1, 0).contiguous().view(torch.uint8) & 127, randn(3, 4))
    with pytest.warns(exportslim.LoweringWarning, match="view_copy.dtype_out"):
        exportslim.lower(program)


def test_empty_tensors_with_a_dynamic_size_may_be_joined():
    model = Model(lambda m, x: torch.cat([x.cumsum(0)[:, 2:3], x[:, 3:]], 1))
    lower_and_check(model, [(randn(3, 2),), (randn(5, 2),)], dynamic=[{0: Dim("rows", max=6)}])


def test_a_result_may_be_channels_last_on_five_axes():
    x = randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    lower_and_check(Model(lambda m, x: (x * 2).unsqueeze(2).clone()), [(x,)])


def test_a_stride_is_computed_from_the_sizes():
    model = Model(lambda _, x: x * torch.ops.aten.sym_stride.int(x, 0))
    calls, dynamic = [(randn(2, 5, 3),), (randn(2, 8, 3),)], [{1: Dim("length", max=8)}]
    assert "sym_stride" in export(model, *calls[0], dynamic=dynamic).graph_module.code
    lower_and_check(model, calls, dynamic=dynamic)
