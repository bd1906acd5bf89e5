import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exportslim
from tests.backends.files import delegates, lowered_and_verified, operators, state_of
from tests.kit import Model, export, randn
from tests.lowering.running import undelegated

backend = pytest.importorskip("executorch.backends.vulkan.partitioner.vulkan_partitioner")
if not hasattr(pytest.importorskip("executorch.backends.vulkan.op_registry"), "register_any_dim"):
    pytest.skip("this release's backend lacks operators that the forms use", allow_module_level=True)


def test_a_decoder_step_is_one_call_and_its_cache_stays_with_the_runtime():
    def body(m, x, position):
        m.keys.index_copy_(2, position, x)
        return F.scaled_dot_product_attention(x, m.keys, m.keys, torch.arange(8) <= position[:, None])

    calls = [(randn(1, 2, 1, 4), torch.tensor([at])) for at in range(3)]
    program = export(Model(body, keys=torch.zeros(1, 2, 8, 4)), *calls[0])
    lowered = lowered_and_verified(program, "vulkan", calls)
    assert lowered.report.lowering.partitions == 1
    assert lowered.report.lowering.kernels == ("aten::index_put_",)


def test_attention_may_be_reshaped_as_it_is():
    def body(q, k):
        return F.scaled_dot_product_attention(q, k, k).reshape(1, -1).sin()

    program = export(body, randn(1, 3, 2, 4), randn(1, 3, 8, 4))
    assert lowered_and_verified(program, "vulkan").report.lowering.partitions == 1


def test_a_call_that_is_left_to_the_cpu_stays_one_call():
    length = torch.export.Dim("length", min=2, max=256)
    inputs = torch.randint(9, (2, 128)), torch.zeros(1, 1, dtype=torch.long), torch.arange(128)[None]
    program = export(lambda x, i, j: x[i, j], *inputs, dynamic=[{1: length}, None, {1: length}])
    assert "aten::index_select.out" not in lowered_and_verified(program, "vulkan").report.lowering.kernels


def test_a_users_partitioner_gets_the_rewrites_and_leaves_state_and_formats_to_the_runtime():
    def body(m, x):
        return m.fc(m.total.add_(x.mean((2, 3)))) + 1

    x = randn(2, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    program = export(Model(body, fc=nn.Linear(4, 4), total=torch.zeros(2, 4)), x)
    lowered = lowered_and_verified(program, "xnnpack", partitioner=backend.VulkanPartitioner())
    (delegate,) = delegates(lowered)
    assert lowered.target.name == "vulkan" and {"linear", "mean"} <= set(operators(delegate.original_module))
    assert state_of(lowered.edge_programs["forward"]) == {"total"} and undelegated(lowered) == {"clone"}


def test_a_reshape_that_the_backend_takes_for_an_unsqueeze_is_given_another_form():
    program = export(lambda x, y: x.sin().reshape(1, 1, 3) + y, randn(3, 1), randn(1, 2, 3))
    assert lowered_and_verified(program, "vulkan").report.lowering.partitions == 1


@pytest.mark.parametrize(
    ("kernels", "backends"),
    [(None, ("XnnpackBackend",)), ("aten::*", ()), ("aten::*, XnnpackBackend::*", ("XnnpackBackend",))],
)
def test_what_is_left_goes_to_xnnpack_if_the_runtime_has_it(kernels, backends):
    program = export(nn.Conv2d(4, 4, 3), randn(16, 4, 8, 8))
    assert lowered_and_verified(program, "vulkan", kernels=kernels).report.lowering.backends == backends


def test_quantize_writes_the_forms_that_the_backend_fuses():
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 8))
    quantized = exportslim.quantize(
        export(model, randn(1, 4, 4, 4)), "vulkan", scheme="static_int8", max_error=1
    )
    (delegate,) = delegates(lowered_and_verified(quantized.program, "vulkan"))
    assert b"q8ta_conv2d" in delegate.processed_bytes and b"_weight_int8pack_mm" in delegate.processed_bytes
    assert b"dequantize_per_channel" not in delegate.processed_bytes


def test_dynamic_quantization_for_another_target_is_refused_by_name():
    quantized = exportslim.quantize(
        export(nn.Linear(8, 8), randn(2, 8)), scheme="dynamic_int8", measure=False
    )
    with pytest.raises(exportslim.InputError, match=r"another target: vulkan has no kernel for .*per_token"):
        exportslim.lower(quantized.program, "vulkan")
