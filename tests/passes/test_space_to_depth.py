from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import exportslim
from tests.kit import Model, every_dialect, optimized, randn, unchanged

ROWS_FIRST = [(0, 0), (0, 1), (1, 0), (1, 1)]
COLUMNS_FIRST = [(0, 0), (1, 0), (0, 1), (1, 1)]
JUMBLED = [(1, 1), (0, 0), (0, 1), (1, 0)]


def focus(x, phases=COLUMNS_FIRST):
    return torch.cat([x[..., i::2, j::2] for i, j in phases], 1)


def before_a_convolution(stack, *shape, **options):
    return Model(lambda m, x: m.conv(stack(x)), conv=nn.Conv2d(*shape, **options))


def assert_one_convolution(model, x, **options):
    rewrite = optimized(model, x, by="space_to_depth", **options)
    assert len(rewrite.calls()) == rewrite.count("conv1d", "conv2d", "convolution") == 1


@every_dialect
@pytest.mark.parametrize("phases", [COLUMNS_FIRST, JUMBLED])
def test_phases_in_any_order_go_into_the_convolution(dialect, phases):
    model = before_a_convolution(lambda x: focus(x, phases), 12, 5, (3, 2), stride=(1, 2), padding=(1, 2))
    assert_one_convolution(model, randn(2, 3, 8, 12), dialect=dialect, dynamic=[{0: Dim("batch", max=9)}])


@every_dialect
def test_pixel_unshuffle_goes_into_the_convolution(dialect):
    model = before_a_convolution(lambda x: F.pixel_unshuffle(x, 3), 18, 4, 3, padding=1)
    assert_one_convolution(model, randn(2, 2, 9, 12), dialect=dialect)


def test_one_dimension_works_like_two():
    stack = lambda x: torch.cat([x[..., 2::3], x[..., 0::3], x[..., 1::3]], 1)
    assert_one_convolution(Model(lambda m, x: m.conv(stack(x)), conv=nn.Conv1d(6, 4, 2)), randn(1, 2, 12))


def test_a_permute_that_only_looks_like_space_to_depth_stays():
    tiles = lambda x: x.view(1, 3, 2, 4, 2, 4).permute(0, 1, 2, 4, 3, 5).reshape(1, 12, 4, 4)
    unchanged(before_a_convolution(tiles, 12, 5, 3), randn(1, 3, 8, 8), by="space_to_depth")


@pytest.mark.parametrize("phases", [ROWS_FIRST[:3], [*ROWS_FIRST[:3], (0, 0)]])
def test_a_missing_phase_is_never_read(phases):
    x = randn(1, 3, 8, 8)
    x[..., 1::2, 1::2] = torch.inf
    unchanged(before_a_convolution(lambda x: focus(x, phases), 3 * len(phases), 5, 3), x, by="space_to_depth")


@pytest.mark.parametrize("options", [{"dilation": 2}, {"groups": 2}])
def test_a_convolution_that_cannot_take_it_gets_one_permute(options):
    rewrite = optimized(before_a_convolution(focus, 12, 4, 2, **options), randn(1, 3, 8, 8), target="xnnpack")
    assert (rewrite.count("permute"), rewrite.count("slice", "cat")) == (1, 0)


def test_a_convolution_of_one_channel_takes_it_in_too():
    rewrite = optimized(before_a_convolution(focus, 4, 1, 3), randn(1, 1, 8, 8))
    assert rewrite.calls("conv2d")[0].args[1].meta["val"].shape == (1, 1, 6, 6)


def test_the_target_bounds_the_stride_and_the_rank():
    target = replace(exportslim.get_target("generic"), max_stride=3, max_rank=4)
    rewrite = optimized(before_a_convolution(focus, 12, 4, 3, stride=2), randn(1, 3, 8, 8), target=target)
    assert rewrite.calls("conv2d")[0].args[3] == [2, 2]
    assert max(map(len, rewrite.shapes())) == 4


@every_dialect
def test_patch_merging_on_the_last_axis_becomes_one_permute(dialect):
    merge = lambda x: torch.cat([x[:, i::2, j::2] for i, j in COLUMNS_FIRST], -1)
    rewrite = optimized(merge, randn(2, 4, 6, 3), dialect=dialect, target="xnnpack", by="space_to_depth")
    assert (rewrite.count("permute"), rewrite.count("slice", "cat")) == (1, 0)


def test_xnnpack_prefers_one_permute_to_a_wide_kernel_on_few_channels():
    rewrite = optimized(before_a_convolution(focus, 12, 32, 3), randn(1, 3, 64, 64), target="xnnpack")
    assert (rewrite.count("permute"), rewrite.count("slice", "cat")) == (1, 0)
    assert "wider kernel" in rewrite.reasons("space_to_depth")
