"""Cadence's own conversions, run by their reference implementations."""

import pytest
import torch

from exportslim.ops.work import Kind, work_of
from tests.kit import optimized, randn, unchanged
from tests.quantizing import codes, dq, q

pytest.importorskip("executorch.backends.cadence.aot.ops_registrations")
pytest.importorskip("executorch.backends.cadence.aot.ref_implementations")

cadence = torch.ops.cadence
DTYPES = {"": torch.int8, "_asym8s": torch.int8, "_asym8u": torch.uint8, "_asym16s": torch.int16}


def conversions(variant, scale=0.05):
    limits = torch.iinfo(dtype := DTYPES[variant])
    parameters = (scale, 3, limits.min, limits.max, dtype)
    return [
        lambda x, way=way: getattr(cadence, f"{way}_per_tensor{variant}")(x, *parameters)
        for way in ("quantize", "dequantize")
    ]


def dtypes(rewrite, name):
    return [node.meta["val"].dtype for node in rewrite.calls(name)]


@pytest.mark.parametrize("variant", DTYPES)
def test_a_slice_goes_before_both_conversions(variant):
    quantize, dequantize = conversions(variant)
    rewrite = optimized(lambda x: dequantize(quantize(x))[:2], randn(16, 4), target="cadence", by="slices")
    assert set(rewrite.shapes()) == {(2, 4)}


@pytest.mark.parametrize("variant", DTYPES)
def test_a_round_trip_around_movement_moves_the_integers(variant):
    quantize, dequantize = conversions(variant)
    x = codes(3, 4).to(DTYPES[variant])
    rewrite = optimized(lambda x: quantize(dequantize(x).t().reshape(2, 6)), x, target="cadence")
    assert not any("quantize" in str(node.target) for node in rewrite.calls())


def test_a_round_trip_to_another_scale_is_one_call():
    (quantize, _), (_, dequantize) = conversions("", 0.1), conversions("")
    rewrite = optimized(lambda x: quantize(dequantize(x)), codes(3, 4), target="cadence", by="requantize")
    assert len(rewrite.calls()) == rewrite.count("cadence::requantize") == 1


def test_a_round_trip_to_a_narrower_range_stays():
    _, dequantize = conversions("")
    model = lambda x: cadence.quantize_per_tensor(dequantize(x), 0.01, 0, -100, 100, torch.int8)
    unchanged(model, codes(3, 4), target="cadence")


def requantize(x):
    scale, zero = torch.tensor([0.05]), torch.tensor([1], dtype=torch.int32)
    return cadence.requantize(x, scale, zero, scale * 2, zero, torch.int8)


def requantize_per_tensor(x):
    return cadence.requantize.per_tensor(x, 0.05, 1, 0.1, 1, torch.int8)


@pytest.mark.parametrize("convert", [requantize, requantize_per_tensor])
def test_permutes_cancel_across_a_requantize(convert):
    model = lambda x: convert(x.permute(2, 0, 1)).permute(1, 2, 0) + 1
    assert optimized(model, codes(2, 3, 4), target="cadence", by="layout").count("permute") == 0


def test_branches_of_a_hoisted_quantize_write_no_more_than_after_cadences_own_passes():
    def model(x):
        hoisted = q(x).view(32, 6)
        return [
            q(dq(hoisted[6 * at : 6 * at + 6]), scale) for at, scale in enumerate((0.05, 0.05, 0.05, 0.2))
        ]

    works = map(work_of, optimized(model, randn(64, 3), dialect="edge", target="cadence").calls())
    assert sum(work.bytes for work in works if work.kind is not Kind.VIEW) <= 372
