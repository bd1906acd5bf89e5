"""Winograd's algorithm and im2col: their results, and where they are chosen."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import exportslim
from exportslim.backends import timing
from exportslim.backends.quantization import Precision
from exportslim.runtime import LoadedMethod
from tests import phone
from tests.kit import Model, count, export, randn
from tests.lowering.running import assert_runs_like, lower_and_check, undelegated

pytest.importorskip("executorch")

from exportslim.backends.xnnpack import algorithms
from exportslim.backends.xnnpack.delegate import XnnpackDelegate
from exportslim.backends.xnnpack.processors import Processors
from exportslim.backends.xnnpack.serialization import lacking_kinds
from exportslim.backends.xnnpack.subgraph import HALF_FILTERS

BOTH, DOWN, ACROSS, IM2COL = (form.name for form in algorithms._FORMS)
# On this processor products are so slow that every algorithm pays, even for a tiny layer.
SLOW = replace(timing.X86, product={**timing.X86.product, Precision.FLOAT: 1e2}, indirect_product=1e3)
EAGER_TO_CHANGE = replace(exportslim.get_target("xnnpack"), delegate=XnnpackDelegate(Processors((SLOW,))))


@pytest.fixture
def only(monkeypatch):
    """Return a function that leaves one algorithm on offer, and returns a target that always takes it."""

    def keep(name):
        monkeypatch.setattr(algorithms, "_FORMS", [x for x in algorithms._FORMS if x.name == name])
        return EAGER_TO_CHANGE

    return keep


def chosen(lowered):
    start = "ran a convolution by "
    return [x.text.removeprefix(start) for x in lowered.report.changes if x.text.startswith(start)]


def side_by_side(*windows):
    layers = nn.ModuleList(nn.Conv2d(4, 6, **{"kernel_size": 3, **window}) for window in windows)
    return Model(lambda m, x: [layer(x).relu() for layer in m.layers], layers=layers)


def stack(*channels):
    return nn.Sequential(*(nn.Conv2d(a, b, 3, padding=1) for a, b in itertools.pairwise(channels)))


@pytest.mark.parametrize(
    ("name", "size"),
    [(BOTH, (10, 13)), (BOTH, (11, 12)), (DOWN, (21, 12)), (ACROSS, (10, 24)), (IM2COL, (10, 13))],
    ids=str,
)
def test_any_padding_and_dilation_give_eagers_result(name, size, only):
    windows = [
        {"padding": 1},
        {"padding": 0, "bias": False},
        {"padding": (2, 0)},
        {"padding": 2, "dilation": 2},
        {"padding": (1, 4), "dilation": (2, 3)},
    ]
    lowered = lower_and_check(side_by_side(*windows), [(randn(2, 4, *size),)], only(name))
    assert chosen(lowered) == [name] * len(windows)
    assert lowered.report.lowering.partitions == 1
    assert not undelegated(lowered)


@pytest.mark.parametrize(
    ("name", "window"),
    [
        (BOTH, {"groups": 2, "padding": 1}),
        (DOWN, {"kernel_size": (3, 5), "stride": (1, 2), "padding": 1}),
        (ACROSS, {"kernel_size": (2, 3), "dilation": (3, 1)}),
        (IM2COL, {"kernel_size": (4, 3), "stride": (3, 2), "padding": 1}),
    ],
    ids=str,
)
def test_groups_and_the_other_axis_are_free(name, window, only):
    assert chosen(lower_and_check(side_by_side(window), [(randn(1, 4, 13, 14),)], only(name))) == [name]


@pytest.mark.parametrize(("layer", "shape"), [(nn.Conv1d, (1, 4, 41)), (nn.Conv3d, (1, 4, 3, 8, 9))])
def test_lines_and_the_planes_of_volumes_are_tiled(layer, shape):
    assert chosen(lower_and_check(layer(4, 6, 3, padding=1), [(randn(*shape),)], EAGER_TO_CHANGE))


def test_a_dynamic_batch_stays_in_one_delegate_and_may_not_be_empty():
    calls, dynamic = [(randn(n, 4, 9, 9),) for n in (2, 1, 3)], ({0: Dim("batch", min=0, max=4)},)
    lowered = lower_and_check(stack(4, 6, 6), calls, EAGER_TO_CHANGE, dynamic)
    assert (chosen(lowered), lowered.report.lowering.partitions) == ([BOTH] * 2, 1)
    with pytest.raises(RuntimeError):
        LoadedMethod(lowered.buffer)(randn(0, 4, 9, 9))


@pytest.mark.parametrize("example", [(8, 10), (9, 11)], ids=str)
def test_dynamic_sizes_may_be_odd_or_even(example):
    model = Model(lambda m, x: (m.layers(x) + x).flatten(2), layers=stack(4, 6, 4))
    calls = [(randn(1, 4, *size),) for size in (example, (7, 16), (16, 5), (2, 3), (15, 15), (4, 4))]
    dynamic = ({2: Dim("height", max=16), 3: Dim("width", max=16)},)
    assert chosen(lower_and_check(model, calls, EAGER_TO_CHANGE, dynamic)) == [BOTH] * 2


@pytest.mark.parametrize("name", [BOTH, DOWN, ACROSS, IM2COL])
def test_a_special_value_reaches_the_outputs_that_it_reaches_in_eager(name, only, cpus):
    """One image for each place in a tile and each value. Only an infinity may turn into NaN."""
    layer, places = nn.Conv2d(4, 6, 3, padding=1), [(0, 0), (3, 4), (4, 3), (4, 4), (5, 5), (8, 7)]
    x = randn(3, len(places), 4, 9, 8)
    for index, place in enumerate(places):
        x[(slice(None), index, 1, *place)] = torch.tensor([math.nan, math.inf, 3e38])
    x[2, 3, 1, 4, 5] = 3e38  # The sum of these neighbours would overflow.
    x = x.flatten(0, 1)
    lowered = exportslim.lower(export(layer, x), only(name))
    assert chosen(lowered) == [name]
    want = layer(x).detach()
    is_ordinary, is_huge = want.abs() < 1e3, want.isfinite() & (want.abs() >= 1e3)
    for cpu, (got,) in phone.outputs_on([cpu for cpu in cpus if cpu != "sme"], lowered.buffer, [x]).items():
        assert torch.equal(got.isfinite(), want.isfinite()), cpu
        assert (got.isnan() | (got == want))[~want.isfinite()].all(), cpu
        torch.testing.assert_close(got[is_ordinary], want[is_ordinary], atol=1e-5, rtol=0)
        torch.testing.assert_close(got[is_huge], want[is_huge], atol=1e32, rtol=0)


@pytest.mark.parametrize(
    ("target", "channels", "stride", "expected"),
    [
        ("xnnpack", 128, 1, [BOTH]),
        ("xnnpack", 8, 1, []),
        ("xnnpack", 64, 2, []),
        ("xnnpack-arm64", 64, 2, []),
        ("xnnpack-x86", 64, 2, [IM2COL]),
    ],
)
def test_the_targets_costs_choose(target, channels, stride, expected):
    layer = nn.Conv2d(channels, channels, 3, stride, 1)
    assert chosen(lower_and_check(layer, [(randn(1, channels, 24, 24),)], target)) == expected


def test_a_strided_pointwise_convolution_is_a_product_only_for_x86():
    layer, calls = nn.Conv2d(256, 256, 1, 2), [(randn(1, 256, 27, 28),)]
    assert chosen(lower_and_check(layer, calls, "xnnpack-x86")) == [IM2COL]
    assert not chosen(lower_and_check(layer, calls))


def test_the_frames_of_a_thin_volume_are_joined_and_tiled():
    assert chosen(lower_and_check(nn.Conv3d(16, 16, 3, padding=1), [(randn(1, 16, 8, 16, 16),)])) == [BOTH]


@pytest.mark.parametrize(("batch", "channels", "side"), [(6, 16, 16), (1, 8, 32), (1, 24, 48), (1, 80, 8)])
@pytest.mark.parametrize("target", ["xnnpack", "xnnpack-arm64"])
def test_no_algorithm_adds_instructions_on_arm(target, batch, channels, side, emulated):
    if "cortex-a76" not in emulated:
        pytest.skip("The costs describe a Cortex-A76.")
    program = export(stack(channels, channels), x := randn(batch, channels, side, side))

    def instructions(**options):
        with phone.load(exportslim.lower(program, target, **options).buffer, "cortex-a76") as loaded:
            loaded((x,))
            return loaded.call("forward", x).instructions

    assert instructions() <= 1.001 * instructions(disable=["choose_algorithms"])


def test_the_budget_goes_where_a_byte_saves_most_and_the_report_offers_the_rest():
    model = nn.Sequential(*stack(32, 32), nn.MaxPool2d(2), *stack(32, 128))
    program, plain = export(model, x := randn(1, 32, 24, 24)), 4 * sum(p.numel() for p in model.parameters())

    def lowered_with(growth):
        lowered = exportslim.lower(program, EAGER_TO_CHANGE, max_constant_growth=growth)
        assert_runs_like(model, lowered.buffer, [(x,)])
        assert len(lowered.buffer) < plain + growth + 50_000  # The rest describes the operations.
        return lowered

    assert chosen(lowered_with(0)) == [IM2COL] * 2
    tight = lowered_with(40_000)
    assert chosen(tight) == [BOTH, IM2COL]
    offer = tight.report.lowering.growth_offers[-1]
    assert 0 < offer.saving < 1
    assert str(offer.max_constant_growth) in str(tight.report)
    ample = lowered_with(offer.max_constant_growth)
    assert (chosen(ample), ample.report.lowering.growth_offers) == ([BOTH] * 2, ())


def test_a_layer_without_room_has_a_reason(only):
    lowered = lower_and_check(stack(4, 6), [(randn(1, 4, 8, 8),)], only(BOTH), max_constant_growth=0)
    assert not chosen(lowered)
    assert any("more of max_constant_growth" in reason.text for reason in lowered.report.reasons)


def test_a_weight_that_several_calls_and_methods_read_grows_once(only):
    model = Model(lambda m, x: m.layer(F.max_pool2d(m.layer(x), 2)), layer=nn.Conv2d(64, 64, 3, padding=1))
    methods = {name: export(model, randn(1, 64, side, side)) for name, side in (("small", 12), ("large", 16))}
    lowered = exportslim.lower(methods, only(BOTH), max_constant_growth=140_000)
    assert chosen(lowered) == [BOTH] * 4
    assert len(lowered.buffer) < 1.5 * 16 * 64 * 64 * 4
    assert_runs_like(model, lowered.buffer, [(randn(1, 64, 16, 16),)], "large")


def test_weights_in_16_bits_stay_so(only):
    model, x = stack(64, 64).bfloat16(), randn(1, 64, 8, 8).bfloat16()
    lowered = exportslim.lower(export(model, x), only(BOTH))
    assert chosen(lowered) == [BOTH]
    if HALF_FILTERS not in lacking_kinds():
        assert len(lowered.buffer) < 0.75 * 16 * 64 * 64 * 4
    assert_runs_like(model, lowered.buffer, [(x,)], tolerance=1e-2)


def test_float16_and_external_and_broken_weights_stay():
    from executorch.exir import ExecutorchBackendConfig

    x, broken = randn(1, 4, 8, 8), stack(4, 6).requires_grad_(False)
    broken[0].weight[0, 0, 0, 0] = math.inf
    external = {"backend_config": ExecutorchBackendConfig(external_constants=True)}
    assert not chosen(exportslim.lower(export(stack(4, 6).half(), x.half()), EAGER_TO_CHANGE))
    assert not chosen(exportslim.lower(export(stack(4, 6), x), EAGER_TO_CHANGE, **external))
    assert not chosen(exportslim.lower(export(broken, x), EAGER_TO_CHANGE))


@pytest.mark.parametrize("name", ["choose_algorithms", "convolutions"])
def test_it_can_be_disabled(name):
    assert not chosen(lower_and_check(stack(4, 6), [(randn(1, 4, 8, 8),)], EAGER_TO_CHANGE, disable=[name]))


@pytest.mark.parametrize("name", [BOTH, IM2COL])
def test_it_follows_the_users_edge_passes(name, only):
    from torch.fx.passes.infra.pass_base import PassResult

    passes = [lambda module: PassResult(module, False)]
    lowered = lower_and_check(stack(4, 6), [(randn(1, 4, 9, 9),)], only(name), transform_passes=passes)
    assert chosen(lowered) == [name]


@pytest.mark.filterwarnings("ignore:The error is measured on the one call")
def test_quantize_sees_the_plain_layer():
    x = randn(1, 16, 8, 8)
    quantized = exportslim.quantize(
        export(stack(16, 16), x), inputs=[(x,)], scheme="static_int8", max_error=1
    )
    lowered = exportslim.lower(quantized.program, EAGER_TO_CHANGE)
    assert not chosen(lowered)
    assert not undelegated(lowered)
    assert count(quantized.program, "conv2d") == 1


@pytest.mark.parametrize("name", [BOTH, IM2COL])
def test_a_float_layer_between_quantized_ones_is_changed(name, only):
    import torch.ao.quantization.fx._decomposed

    ops, int8 = torch.ops.quantized_decomposed, (0.03, 0, -128, 127, torch.int8)

    def rounded(x):
        return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *int8), *int8)

    model, x = Model(lambda m, x: rounded(m.layer(rounded(x))), layer=stack(4, 6)), randn(1, 4, 8, 8)
    lowered = exportslim.lower(export(model, x), only(name))
    assert chosen(lowered) == [name]
    assert_runs_like(model, lowered.buffer, [(x,)], tolerance=0.031)
