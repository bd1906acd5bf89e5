import pytest
import torch
from torch import nn

import exportslim
from exportslim.backends.cortex_m import tools
from tests.backends.files import lowered_and_verified, operators
from tests.kit import Model, export, randn

pytest.importorskip("executorch")
pytestmark = pytest.mark.skipif(not tools.is_installed(), reason="needs ExecuTorch's Cortex-M backend")

ALONE = ["compare_with_stock"]


def quantized(model, x, target="cortex-m55"):
    return exportslim.quantize(export(model, x), target, scheme="static_int8", max_error=1).program


def kernels(lowered):
    return [
        name.removeprefix("cortex_m::")
        for name in operators(lowered.edge_programs["forward"])
        if "::" in name
    ]


def branches():
    body = lambda m, x: m.last(torch.cat([m.a(x).relu(), m.b(x)[:, :2]], 1))
    return Model(body, a=nn.Conv2d(3, 4, 3, padding=1), b=nn.Conv2d(3, 4, 1), last=nn.Conv2d(6, 4, 1))


def test_a_float_model_becomes_int8_kernels_with_a_transpose_at_each_end():
    lowered = lowered_and_verified(quantized(branches(), randn(1, 3, 8, 8), "cortex-m4"), "cortex-m4")
    convolutions = ["quantized_conv2d_nhwc"] * 3
    assert kernels(lowered) == [
        "quantize_per_tensor",
        "transpose",
        *convolutions,
        "transpose",
        "dequantize_per_tensor",
    ]
    facts = lowered.report.lowering
    assert facts.planned_bytes <= facts.stock.planned_bytes and facts.file_bytes <= facts.stock.file_bytes
    assert "Stock lowering takes" in str(lowered.report)


def test_channels_last_tensors_are_read_as_they_lie():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AvgPool2d(4), nn.Flatten(), nn.Linear(4, 2))
    x = randn(1, 3, 6, 6).contiguous(memory_format=torch.channels_last)
    lowered = lowered_and_verified(quantized(model, x), "cortex-m55", disable=ALONE)
    layers = ["quantized_conv2d", "quantized_avg_pool2d", "quantized_linear"]
    assert kernels(lowered) == ["quantize_per_tensor", *layers, "dequantize_per_tensor"]
    assert all(name.startswith("cortex_m::") for name in lowered.report.lowering.kernels)


def test_another_format_is_converted_as_codes():
    x = randn(1, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    lowered = lowered_and_verified(quantized(branches(), x), "cortex-m55", disable=ALONE)
    copies = [x for x in lowered.edge_programs["forward"].graph.nodes if "clone" in x.name]
    assert copies and {copy.meta["val"].dtype for copy in copies} == {torch.int8}


def test_convolutions_and_attention_in_one_model():
    def body(m, x):
        tokens = m.fc(nn.functional.hardswish(4 * m.conv(x)).flatten(2).transpose(1, 2))
        return torch.softmax(tokens @ tokens.mT * 0.5, -1) @ tokens

    model = Model(body, conv=nn.Conv2d(3, 4, 3), fc=nn.Linear(4, 4))
    lowered = lowered_and_verified(quantized(model, randn(1, 3, 5, 5)), "cortex-m55", disable=ALONE)
    assert {"quantized_conv2d_nhwc", "quantized_linear", "quantized_batch_matmul", "softmax"} <= set(
        kernels(lowered)
    )


def test_a_users_own_passes_get_the_targets_kernels():
    passes = tools.backend_module("passes.cortex_m_pass_manager").CortexMPassManager()
    program = quantized(nn.Linear(4, 4), randn(2, 4))
    lowered = lowered_and_verified(program, "xnnpack", partitioner=[], transform_passes=passes, disable=ALONE)
    assert lowered.target.name == "cortex-m55" and "quantized_linear" in kernels(lowered)


def test_a_call_that_another_quantizer_marked_keeps_its_conversions():
    pytest.importorskip("tosa_serializer")
    from tests.backends import pt2e

    program = pt2e.quantized(export(lambda x: (x.exp() + x).mean(1), randn(2, 8)), pt2e.tosa_quantizer())
    lowered = lowered_and_verified(program, "cortex-m55", disable=ALONE)
    assert "quantized_add" in kernels(lowered) and "aten::exp.out" in lowered.report.lowering.kernels


def test_a_layer_that_was_quantized_for_another_target_is_refused_by_name():
    program = quantized(nn.Sequential(nn.Linear(4, 4)), randn(2, 4), "xnnpack")
    with pytest.raises(exportslim.InputError, match="another target: cortex-m55 has no kernel"):
        exportslim.lower(program, "cortex-m55")


def test_the_kernels_are_the_devices():
    listed = exportslim.get_target("cortex-m55").kernels()
    assert {"cortex_m::transpose.out", "aten::add.out", "dim_order_ops::_clone_dim_order.out"} <= listed
    lowered = lowered_and_verified(export(lambda x: torch.fft.rfft(x).real, randn(8)), "cortex-m55")
    assert not any("fft" in name for name in lowered.report.lowering.kernels)
