"""Optimizing before and after quantization for XNNPACK."""

import importlib.util
import io

import pytest
import torch
from torch import nn
from torch.nn import functional

import exportslim
from exportslim.runtime import LoadedMethod
from tests.backends.pt2e import error_of, quantized, stored, xnnpack_config, xnnpack_quantizer
from tests.kit import Model, calls, count, export, optimized, randn
from tests.quantizing import DQ, dq, q

pytest.importorskip("executorch")


def last_token():
    body = lambda m, x: m.head(m.hidden(x.transpose(1, 2)).relu())[:, -1]
    return Model(body, hidden=nn.Linear(16, 32), head=nn.Linear(32, 24)), randn(2, 16, 6)


def test_a_filter_by_module_name_finds_a_layer_that_was_rewritten():
    model, x = last_token()
    rewrite = optimized(model, x, target="xnnpack-stock", by="slices")
    stock, ours = (
        quantized(program, xnnpack_quantizer().set_module_name("head", xnnpack_config()))
        for program in (rewrite.before, rewrite.after)
    )
    assert {shape for dtype, shape in stored(ours) if dtype == torch.int8} == {(24, 32)}
    assert error_of(ours.module()(x), model(x)) <= 1.3 * error_of(stock.module()(x), model(x))


def test_a_rewritten_convolution_still_takes_in_its_batch_norm():
    body = lambda m, x: m.norm(m.conv(functional.pixel_unshuffle(x, 2))).relu()
    model, x = Model(body, conv=nn.Conv2d(12, 8, 3), norm=nn.BatchNorm2d(8)), randn(1, 3, 12, 12)
    model.norm.running_mean.normal_()
    torch.export.save(optimized(model, x, by="space_to_depth").after, file := io.BytesIO())
    ours = quantized(torch.export.load(file), xnnpack_quantizer().set_global(xnnpack_config()))
    assert count(ours, "batch_norm") == 0
    assert error_of(ours.module()(x), model(x)) < 0.03


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
def test_a_quantized_program_stays_one_delegate(is_dynamic):
    model, x = last_token()
    program = quantized(
        export(model, x), xnnpack_quantizer().set_global(xnnpack_config(is_dynamic=is_dynamic))
    )
    lowered = exportslim.lower(program)
    assert lowered.report.lowering.partitions == 1
    assert not {call.operator for call in lowered.report.lowering.undelegated} - {"select"}
    assert error_of(LoadedMethod(lowered.buffer)(x)[0], program.module()(x)) < 0.03


def test_a_view_that_ends_up_between_two_scales_still_loads():
    model, x = lambda x: dq(q(dq(q(x.sin())).view(2, 12).chunk(1)[0], 0.1), 0.1), randn(4, 6)
    torch.testing.assert_close(
        LoadedMethod(exportslim.lower(export(model, x)).buffer)(x)[0], model(x), atol=0.11, rtol=0
    )


def test_a_sliced_weight_stays_integers_and_each_unit_stays_whole():
    model, x = Model(lambda m, x: m.fc(x)[:, :8], fc=nn.Linear(16, 64)), randn(4, 16)
    program = quantized(export(model, x), xnnpack_quantizer().set_global(xnnpack_config()))
    rewrite = optimized(program, target="xnnpack-stock", by="slices")
    assert stored(rewrite.after) == [(torch.int8, (8, 16))]
    (linear,) = rewrite.calls("linear")
    assert all("dequantize" in str(operand.target) for operand in linear.args[:2])
    assert ["quantize_per_tensor" in str(user.target) for user in linear.users] == [True]


def test_the_readers_of_one_tensor_each_keep_their_dequantize():
    body = lambda m, x: m.a(x) + m.b(x)
    model = Model(body, a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    program = quantized(export(model, randn(4, 8)), xnnpack_quantizer().set_global(xnnpack_config()))
    slim = exportslim.optimize(program, "xnnpack").program
    assert [len(node.users) for node in calls(slim, DQ)] == [1] * count(program, DQ)


def torchao_configs():
    import torchao.quantization as ao

    dynamic, groups = ao.Int8DynamicActivationIntxWeightConfig, ao.PerGroup(32)
    asymmetric = ao.MappingType.ASYMMETRIC
    return {  # with the bytes that a weight may take
        "8da4w": (dynamic(torch.int4, groups), 0.65),
        "8da4w_by_channel": (dynamic(torch.int4, ao.PerAxis(0)), 0.6),
        "8da8w": (dynamic(torch.int8, ao.PerAxis(0)), 1.1),
        "8da4w_asymmetric": (dynamic(torch.int4, groups, weight_mapping_type=asymmetric), 1.25),
        "int4_weights_alone": (ao.IntxWeightOnlyConfig(torch.int4, groups), 1.25),
        "int8_weights_alone": (ao.Int8WeightOnlyConfig(), 1.1),
    }


@pytest.mark.parametrize("name", torchao_configs() if importlib.util.find_spec("torchao") else [])
@torch.no_grad()
def test_a_layer_from_torchao_is_delegated_and_stays_integers(name):
    from torchao.quantization import quantize_

    config, bytes_a_weight = torchao_configs()[name]
    model, x = nn.Sequential(nn.Linear(512, 1024)).eval(), randn(1, 5, 512)
    quantize_(model, config)
    program = export(model, x, dynamic=[{1: torch.export.Dim("tokens", max=8)}])
    lowered = exportslim.lower(program)
    assert not {call.operator for call in lowered.report.lowering.undelegated} & {"linear", "mm", "addmm"}
    assert len(lowered.buffer) < 512 * 1024 * bytes_a_weight
    assert error_of(LoadedMethod(lowered.buffer)(x[:, :3])[0], model(x[:, :3])) < 0.01


@pytest.mark.parametrize(("dtype", "bytes_a_weight"), [("int4", 0.7), ("int8", 1.2)])
@torch.no_grad()
def test_a_tied_table_from_torchao_is_stored_once(dtype, bytes_a_weight):
    import torchao.quantization as ao

    table, head = nn.Embedding(2048, 128, padding_idx=0), nn.Linear(128, 2048, bias=False)
    head.weight = table.weight
    model = Model(lambda m, tokens: m.head(m.table(tokens).tanh()), table=table, head=head)
    form = getattr(torch, dtype), ao.PerGroup(32) if dtype == "int4" else ao.PerAxis(0)
    ao.quantize_(model, ao.IntxWeightOnlyConfig(*form), lambda module, _: module is table)
    ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(*form))
    program = export(model, torch.tensor([[0, 5, 2047]]))
    lowered = exportslim.lower(program)
    exportslim.verify(program, lowered)
    scales_as_floats = 2048 * 4 * 4  # the lookup's are exact, and XNNPACK's are bfloat16
    assert len(lowered.buffer) < 2048 * 128 * bytes_a_weight + scales_as_floats
