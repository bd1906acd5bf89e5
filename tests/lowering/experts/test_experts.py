"""Mixtures of experts on the runtime: the results, and that each expert is called by itself."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import exportslim
from benchmarks.cases import mixtures
from benchmarks.cases.mixtures import Mixture
from exportslim.lowering.executorch import private
from exportslim.runtime import LoadedMethod
from tests.kit import Model, export, needs_executorch, randn
from tests.lowering.running import assert_runs_like, lower_and_check, undelegated

pytestmark = needs_executorch

T = torch.tensor
TOKENS = {"one": [1], "static": [5], "dynamic": [8, 1, 33]}


def routed(lowered):
    return sum(note.pass_name == "experts" for note in lowered.report.changes)


def lowered_mixture(model, tokens, **options):
    dynamic = [{0: Dim("tokens", min=1, max=64)}] if tokens == "dynamic" else None
    return lower_and_check(model, [(randn(n, 128),) for n in TOKENS[tokens] * 2], dynamic=dynamic, **options)


def float_bytes(model):
    return 4 * (model.up.numel() + model.down.numel())


@pytest.mark.parametrize(
    ("form", "tokens", "calls"),
    [
        (mixtures.grouped, "static", 2),
        (mixtures.gathered_by_einsum, "static", 3),
        (mixtures.gathered_by_bmm, "one", 2),
        (mixtures.looped_by_one_hot, "static", 1),
        (mixtures.looped_by_assignment, "one", 1),
        (mixtures.looped_by_nonzero, "dynamic", 1),
        (mixtures.looped_by_masks, "static", 1),
    ],
)
def test_each_form_is_routed_and_stores_its_weights_once(form, tokens, calls):
    model = Mixture(form, experts=6, hidden=256)
    lowered = lowered_mixture(model, tokens)
    assert routed(lowered) == calls
    assert len(lowered.buffer) < 1.05 * float_bytes(model)
    assert undelegated(lowered).isdisjoint({"cat", "bmm", "mm", "masked_select"})
    (plan,) = private.parsed(lowered.buffer).execution_plan
    assert len(plan.delegates) > 5 * calls


def test_weights_that_are_cast_stay_in_16_bits():
    model = Mixture(mixtures.grouped, dtype=torch.bfloat16)
    lowered = lowered_mixture(model, "dynamic")
    assert routed(lowered) == 2
    assert len(lowered.buffer) < 0.55 * float_bytes(model)


@pytest.mark.parametrize(
    ("form", "scheme", "calls"),
    [(mixtures.looped_by_assignment, "int4", 1), (mixtures.gathered_by_bmm, "dynamic_int8", 2)],
)
def test_quantized_experts_are_routed(form, scheme, calls):
    model, inputs = Mixture(form), [(randn(4, 128),) for _ in range(4)]
    program = export(model, *inputs[0])
    quantized = exportslim.quantize(program, inputs=inputs, scheme=scheme, max_error=1)
    lowered = exportslim.lower(quantized.program)
    assert routed(lowered) == calls
    assert len(lowered.buffer) < 0.33 * float_bytes(model)
    assert_runs_like(quantized.program.module(), lowered.buffer, inputs[:1], tolerance=0.05)


def test_a_choice_wraps_or_fails_as_in_eager_and_an_idle_expert_spreads_no_nan():
    weights = randn(6, 256, 128) / 10
    weights[4] = torch.nan
    model = Model(lambda m, x, chosen: (m.weights[chosen] @ x[..., None])[..., 0], weights=weights)
    choices = [T([0, 5, 2]), T([-1, -6, 3]), T([1, 1, 1])]
    lowered = lower_and_check(model, [(randn(3, 128), chosen) for chosen in choices])
    assert routed(lowered) == 1
    for outside in (6, -7):
        with pytest.raises(RuntimeError):
            LoadedMethod(lowered.buffer)(randn(3, 128), T([0, outside, 1]))


def test_rows_after_the_last_group_are_zero_also_inside_a_branch():
    def body(m, x, ends):
        product = lambda x: F.grouped_mm(x, m.weights, offs=ends)
        return torch.cond(x.sum() > 0, product, lambda x: x.repeat(1, 2), (x,))

    x, weights = randn(6, 128).abs(), randn(4, 128, 256) / 10
    lowered = exportslim.lower(export(Model(body, weights=weights), x, T([1, 1, 4, 6]).int()))
    assert routed(lowered) == 1
    method = LoadedMethod(lowered.buffer)
    method(x, T([1, 1, 4, 6]).int())
    expected = torch.cat([x[:2] @ weights[1], x[2:3] @ weights[3], torch.zeros(3, 256)])
    torch.testing.assert_close(method(x, T([0, 2, 2, 3]).int())[0], expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(method(-x, T([0, 2, 2, 3]).int())[0], -x.repeat(1, 2))


def _loop(expert, select=lambda chosen, number: torch.where(chosen == number)[0]):
    def body(m, x, chosen):
        out = torch.zeros_like(x)
        for number in range(4):
            tokens = select(chosen, number)
            out = out.index_add(0, tokens, expert(x[tokens] @ m.weights[number]))
        return out

    return Model(body, weights=randn(4, 256, 256) / 16)


@pytest.mark.parametrize(
    ("model", "calls"),
    [
        pytest.param(_loop(torch.relu), 1, id="choices that repeat or name no expert"),
        pytest.param(_loop(lambda rows: rows.cumsum(0)), 0, id="an expert that mixes its tokens"),
        pytest.param(
            _loop(torch.relu, lambda chosen, number: (chosen == number).any(1).nonzero()[:, 0]),
            0,
            id="a token that may match twice",
        ),
    ],
)
def test_a_loop_is_joined_only_where_that_keeps_its_result(model, calls):
    choices = [T([[0, 1], [3, 2], [1, 3]]), T([[2, 2], [-1, 7], [2, 0]])]
    assert routed(lower_and_check(model, [(randn(3, 256), chosen) for chosen in choices])) == calls


def test_small_experts_stay_dense_and_the_report_says_why():
    model = Model(lambda m, x, ends: F.grouped_mm(x, m.weights, offs=ends), weights=randn(3, 8, 8))
    lowered = lower_and_check(model, [(randn(4, 8), T([1, 3, 4]).int())])
    assert not routed(lowered)
    assert any("too small" in note.text for note in lowered.report.reasons)


def test_without_the_stage_a_gather_stays():
    lowered = lowered_mixture(Mixture(mixtures.gathered_by_bmm), "one", disable=["route_experts"])
    assert not routed(lowered)
    assert len(private.parsed(lowered.buffer).execution_plan[0].delegates) < 6


def test_verify_runs_a_routed_file_on_the_runtime_and_a_call_may_have_no_token():
    model = Mixture(mixtures.looped_by_assignment, experts=6, hidden=256)
    program = torch.export.export(model, (randn(8, 128),), dynamic_shapes=({0: Dim("n", min=0, max=64)},))
    lowered = exportslim.lower(program)
    assert routed(lowered) and lowered.report.lowering.backends == ("XnnpackBackend",)
    assert not exportslim.verify(program, lowered, [(randn(3, 128),)]).unchecked
    assert LoadedMethod(lowered.buffer)(randn(0, 128))[0].shape == (0, 128)


def test_experts_whose_results_have_a_dynamic_width_stay_dense():
    def body(m, x, y, chosen):
        parts = [expert(x) * y for expert in m.experts]
        return torch.cat(parts).index_select(0, chosen * 4 + torch.arange(4))

    layers = (torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.Linear(1024, 1)) for _ in range(4))
    calls = [(randn(4, 512), randn(4, width), T([2, 0, 1, 1])) for width in (20, 7)]
    model = Model(body, experts=torch.nn.ModuleList(layers))
    assert not routed(lower_and_check(model, calls, dynamic=[None, {1: Dim("width", max=64)}, None]))
