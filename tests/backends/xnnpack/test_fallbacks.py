"""Calls that the delegate takes only in another form: the results, and that no slow kernel is left."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import statically_known_true

import exportslim
from exportslim.runtime import LoadedMethod
from tests.kit import Model, export, needs_executorch, randn
from tests.lowering.running import assert_runs_like, lower_and_check, undelegated

pytestmark = needs_executorch

SIDES = [{2: Dim.DYNAMIC(min=8, max=32), 3: Dim.DYNAMIC(min=8, max=32)}]


def assert_keeps_nan(model, calls, dynamic=None):
    lowered = exportslim.lower(export(model, *calls[0], dynamic=dynamic))
    method = LoadedMethod(lowered.buffer)
    for inputs in calls:
        torch.testing.assert_close(
            method(*inputs), list(model(*inputs)), equal_nan=True, atol=1e-4, rtol=1e-4
        )
    return lowered


def with_specials(x):
    flat = x.view(-1)
    flat[3], flat[-2], flat[len(flat) // 2] = torch.nan, torch.inf, -torch.inf
    return x


def test_pooling_rounds_a_dynamic_size_up():
    def body(_, x):
        windows = [(3, 2, 0), (2, 2, 1), (3, 3, 1)]
        maxima = [F.max_pool2d(x, *window, ceil_mode=True) for window in windows]
        return [*maxima, F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 3, 3, 1, True, False)]

    calls = [(randn(1, 4, *sides),) for sides in ((12, 15), (8, 9), (13, 10), (11, 32))]
    lowered = assert_keeps_nan(Model(body), calls, SIDES)
    assert undelegated(lowered).isdisjoint({"max_pool2d_with_indices", "avg_pool2d", "index_select"})


def test_a_dynamic_image_is_resized_by_rows_of_channels():
    def body(m, x):
        y = m.first(x)
        doubled = F.interpolate(y, scale_factor=2, mode="bilinear")
        return [m.second(F.interpolate(doubled, x.shape[2:], mode="bilinear", align_corners=True))]

    model = Model(body, first=nn.Conv2d(3, 16, 3), second=nn.Conv2d(16, 4, 3))
    lowered = assert_keeps_nan(model, [(randn(1, 3, 12, 15),), (randn(1, 3, 31, 8),)], SIDES)
    assert undelegated(lowered).isdisjoint({"upsample_bilinear2d", "permute"})
    lookups = [x for x in lowered.edge_programs["forward"].graph.nodes if "index_select" in x.name]
    assert lookups and all(x.meta["val"].shape[-1] == 16 for x in lookups)


@pytest.mark.parametrize("batches", [(3,), (3, 1, 4)])
def test_extremes_keep_nan_and_infinity(batches):
    def body(_, x):
        return [x.amax((2, 3), keepdim=True), x.amin(1), x.max(-1).values, x.amax((1, 3))]

    dynamic = [{0: Dim("batch", max=4)}] if len(batches) > 1 else None
    lowered = assert_keeps_nan(Model(body), [(with_specials(randn(n, 7, 9, 48)),) for n in batches], dynamic)
    assert undelegated(lowered).isdisjoint({"amax", "amin", "max"})


def test_a_computed_bias_is_tested_by_rows():
    def body(_, q, bias):
        return [F.scaled_dot_product_attention(q, q, q, attn_mask=bias + 1)]

    bias, least = randn(1, 2, 32, 32), torch.finfo(torch.float32).min
    bias[0, 0, 0], bias[0, 0, 1, 5:], bias[0, 1, 2, 3] = -torch.inf, -torch.inf, torch.nan
    bias[0, 1, 3, :9], bias[0, 1, 3, 9:] = least, -torch.inf
    lowered = assert_keeps_nan(Model(body), [(randn(1, 2, 32, 8), bias)])
    assert max(call.bytes for call in lowered.report.lowering.undelegated) <= 4 * 64


@pytest.mark.parametrize("least", [1, 2])
def test_layers_after_a_size_from_data_are_delegated(least):
    def body(m, x, durations):
        frames = x.repeat_interleave(durations, dim=2)
        torch._check(frames.shape[2] >= least)
        torch._check(frames.shape[2] <= 64)
        y = m.norm(m.first(frames).relu().mT)[:, None]
        return m.second(F.scaled_dot_product_attention(y, y, y, is_causal=True)[:, 0].mT)

    first, second = nn.Conv1d(8, 8, 3, padding=1), nn.ConvTranspose1d(8, 4, 4, 2)
    model = Model(body, first=first, norm=nn.LayerNorm(8), second=second)
    durations = [torch.tensor(each) for each in ([2, 3, 1, 4], [0, least, 0, 0], [9, 0, 20, 7])]
    lowered = lower_and_check(model, [(randn(1, 8, 4), each) for each in durations])
    assert undelegated(lowered).isdisjoint({"convolution", "native_layer_norm", "_softmax", "bmm"})


def test_a_slice_to_a_length_from_data_stays_below_that_length():
    def body(m, x, length):
        y, count = x.sin(), length.item()
        torch._check(count >= 2)
        torch._check(count <= 16)
        return m.conv(y[:, :, :count].cos())[:, :2]

    calls = [(randn(1, 8, 16), torch.tensor(n)) for n in (5, 16, 2)]
    lowered = lower_and_check(Model(body, conv=nn.Conv1d(8, 8, 3, padding=1)), calls)
    assert "convolution" not in undelegated(lowered)


def test_a_loaded_encoder_with_a_dynamic_batch_and_length_leaves_the_delegate_only_to_reshape(tmp_path):
    def body(m, x):
        heads = m.before(m.norm(x)).unflatten(2, (2, 8)).transpose(1, 2)
        return m.after(F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2))

    model = Model(body, norm=nn.LayerNorm(16), before=nn.Linear(16, 16), after=nn.Linear(16, 16))
    dynamic = [{0: Dim("batch", max=4), 1: Dim("length", max=16)}]
    torch.export.save(export(model, randn(2, 5, 16), dynamic=dynamic), tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2")
    batch = program.graph.find_nodes(op="placeholder")[-1].meta["val"].shape[0]
    was_known = statically_known_true(batch >= 2)
    lowered = exportslim.lower(program)
    assert_runs_like(model, lowered.buffer, [(randn(*sizes, 16),) for sizes in ((1, 1), (4, 16), (1, 7))])
    assert lowered.report.lowering.partitions == 3 and not undelegated(lowered)
    assert statically_known_true(batch >= 2) == was_known


@pytest.mark.parametrize(("dim", "factor"), [(-1, (5, 8)), (1, (6, 1, 1)), (-1, (1,))], ids=str)
def test_a_negated_half_leaves_its_sign_to_a_smaller_factor(dim, factor):
    def body(_, x, sine):
        first, second = x.chunk(2, dim)
        return (sine * torch.cat([-second, first], dim),)

    lowered = assert_keeps_nan(Model(body), [(with_specials(randn(8, 6, 5, 8)), randn(*factor))])
    assert any("moved a negation" in change.text for change in lowered.report.changes)


def test_the_signs_of_a_long_axis_are_not_stored():
    model, x = Model(lambda _, x, y, c: torch.cat([-x, y], 1) * c), randn(2, 8, 20_000)
    assert len(lower_and_check(model, [(*x, randn(1))]).buffer) < 10_000
