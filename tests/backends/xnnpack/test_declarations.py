"""Each declaration against eager, on the runtime. A group of calls is lowered as one program.

With ``--cpu``, the files run on those emulated processors in place of this machine's.
"""

import pytest
import torch

from tests import phone
from tests.backends.xnnpack import declarations
from tests.backends.xnnpack.declarations import GROUPS, lowered_together

pytest.importorskip("executorch")

every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)


def assert_like_eager(calls, cpus, dtype=torch.float32, target="xnnpack", **tolerances):
    """Returns the operators that the delegate left."""
    inputs, wanted, lowered = lowered_together(list(calls.values()), dtype, target)
    wrong = {
        (cpu, name): (want, have)
        for cpu, got in phone.outputs_on(cpus, lowered.buffer, inputs).items()
        for name, want, have in zip(calls, wanted, got, strict=True)
        if (want.shape, want.dtype) != (have.shape, have.dtype)
        or not torch.allclose(have, want, equal_nan=True, **tolerances)
    }
    assert not wrong, (list(wrong), wrong)
    return [(call.operator, call.reason) for call in lowered.report.lowering.undelegated]


def taken(calls):
    return {name: call for name, call in calls.items() if call.delegated}


@pytest.mark.parametrize("group", GROUPS, ids=lambda group: group.__name__)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 2e-2)], ids=str)
def test_a_declared_call_is_delegated_and_matches_eager(group, dtype, tolerance, cpus):
    left = assert_like_eager(taken(group()), cpus, dtype, atol=tolerance, rtol=tolerance)
    assert not left, left


@every_dtype
@pytest.mark.parametrize("target", ["xnnpack", "xnnpack-arm64"])
def test_nan_infinity_and_extremes_are_kept(dtype, target, cpus):
    if target == "xnnpack-arm64" and not (cpus := [cpu for cpu in cpus if cpu in phone.CPUS]):
        pytest.skip("needs --cpu with an Arm processor")
    if dtype == torch.float16:  # QEMU flushes x86's float16 denormals, which the real instructions keep.
        cpus = [cpu for cpu in cpus if cpu != "haswell"]
    tolerances = {"atol": 1e-6, "rtol": 1e-4} if dtype == torch.float32 else {"atol": 4e-3, "rtol": 1e-2}
    assert assert_like_eager(declarations.special_values(dtype), cpus, dtype, target, **tolerances) == []


def test_a_float32_product_keeps_nan_without_sme(cpus):
    without_sme = [cpu for cpu in cpus if cpu != "sme"]
    assert assert_like_eager(declarations.special_products(), without_sme, atol=1e-6, rtol=1e-4) == []


@every_dtype
def test_max_pooling_outside_the_delegate_keeps_nan(dtype, cpus):
    assert assert_like_eager(declarations.portable_poolings(), cpus, dtype, atol=0, rtol=0)


def test_a_refused_call_is_left_with_its_reason(cpus):
    refused = {name: call for group in GROUPS for name, call in group().items() if not call.delegated}
    reasons = {reason for _, reason in assert_like_eager(refused, cpus, atol=2e-5, rtol=2e-5)}
    assert reasons >= {
        "XNNPACK's tensors have at most 6 axes",
        "the delegate's format holds no infinite padding",
        "its stride is above its kernel",
        "XNNPACK pads a dilated window with its nearest element",
        "its scale is not the ratio of its sizes",
    }


def test_static_int8_is_within_one_step_of_eager(cpus):
    assert assert_like_eager(declarations.static_int8(), cpus, atol=0.0501, rtol=0) == []


def test_dynamic_int8_is_within_its_rounding_of_eager(cpus):
    assert assert_like_eager(declarations.dynamic_int8(), cpus, atol=0.05, rtol=0) == []
