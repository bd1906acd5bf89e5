"""Honest rounding passes and small faults do not, at every precision."""

import pytest
import torch
from torch import nn

import exportslim
from exportslim import VerificationError
from tests.verification.programs import export, randn, verify_pair

WIDTH, DEPTH = 64, 12
QUANTIZED = torch.ops.quantized_decomposed


def whole(x, weight):
    return x @ weight


def in_halves(x, weight):
    return x[:, : WIDTH // 2] @ weight[: WIDTH // 2] + x[:, WIDTH // 2 :] @ weight[WIDTH // 2 :]


def one_column_short(x, weight):
    return x[:, 1:] @ weight[1:]


def requantized(x, scale=0.04):
    limits = (scale, 0, -128, 127, torch.int8)
    return QUANTIZED.dequantize_per_tensor(QUANTIZED.quantize_per_tensor(x, *limits), *limits)


def deep(multiply, between=lambda x: x):
    def body(m, x):
        for layer in range(DEPTH):
            x = between(nn.functional.layer_norm(x + multiply(x, m.weights[layer]).tanh(), [WIDTH]))
        return x.float()

    return body


def verify_deep(first, second, dtype=torch.float32):
    weights = randn(DEPTH, WIDTH, WIDTH, dtype=dtype) / 8
    return verify_pair(first, second, randn(16, WIDTH, dtype=dtype), weights=weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_another_order_of_sums_passes_and_a_missing_term_does_not(dtype):
    assert verify_deep(deep(whole), deep(in_halves), dtype).largest_error > 0
    with pytest.raises(VerificationError, match="more than rounding explains"):
        verify_deep(deep(whole), deep(one_column_short), dtype)


def test_a_fault_of_one_part_in_a_thousand_is_found_in_float32():
    with pytest.raises(VerificationError):
        verify_deep(deep(whole), deep(lambda x, weight: x @ weight * 1.001))


def test_values_that_land_on_the_next_level_pass_and_a_wrong_range_does_not():
    nudged = lambda x: requantized(x + 2e-4)
    assert verify_deep(deep(whole, requantized), deep(whole, nudged)).largest_error > 0.01
    with pytest.raises(VerificationError):
        verify_deep(deep(whole, requantized), deep(whole, lambda x: requantized(x, scale=0.01)))


def test_a_sum_that_cancels_to_nothing_passes():
    centred = lambda x: x - x.mean(1, keepdim=True)
    checked = verify_pair(
        lambda m, x: centred(x).sum(1), lambda m, x: centred(x).flip(1).sum(1), randn(8, 99)
    )
    assert checked.largest_error > 0.1


def test_a_mask_of_the_lowest_float_hides_no_fault():
    masked = lambda x: x.masked_fill(torch.arange(4) > 0, torch.finfo().min)
    with pytest.raises(VerificationError):
        verify_pair(lambda m, x: masked(x.sin()), lambda m, x: masked(x.sin() * 1.01))


def test_a_program_that_rounding_upsets_does_not_excuse_everything():
    upset = lambda m, x: (x.exp() * 1e7).sin()
    with pytest.raises(VerificationError):
        verify_pair(upset, lambda m, x: -upset(m, x))


def test_a_loop_that_waits_for_convergence_still_ends():
    def halve(start):
        test = lambda old, new: (old != new).any()
        return torch.while_loop(test, lambda old, new: (new.clone(), new / 2 + 0.3), (start + 1, start))[1]

    with pytest.raises(VerificationError):
        verify_pair(lambda m, x: halve(x), lambda m, x: halve(x) * 1.001, randn(64))


def test_a_tolerance_replaces_the_measured_one():
    first, second = export(lambda m, x: x.sin()), export(lambda m, x: x.sin() * 1.01)
    assert 0.001 < exportslim.verify(first, second, tolerance=0.01).largest_error < 0.01
    with pytest.raises(VerificationError):
        exportslim.verify(first, second, tolerance=0.001)
