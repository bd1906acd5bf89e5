import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.kit import every_dialect, optimized, randn, unchanged

REPEATS = ("repeat_interleave", "repeat", "expand")


def assert_nothing_as_large_as(rewrite, *shape):
    assert all(torch.Size(found).numel() < torch.Size(shape).numel() for found in rewrite.shapes(*REPEATS))


@every_dialect
@pytest.mark.parametrize(
    "repeat",
    [
        lambda k: k.repeat_interleave(3, 1),
        lambda k: k.repeat(1, 3, 1, 1),
        lambda k: k[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2),
    ],
)
def test_a_repeated_right_factor_is_read_once(dialect, repeat):
    rewrite = optimized(
        lambda q, k: q @ repeat(k).mT, randn(2, 6, 2, 4), randn(2, 2, 32, 4), dialect=dialect, by="repeats"
    )
    assert rewrite.count(*REPEATS) == 0


def test_a_repeated_left_factor_is_read_once():
    rewrite = optimized(
        lambda a, b: a.repeat_interleave(3, 0) @ b, randn(2, 16, 32), randn(6, 32, 2), by="repeats"
    )
    assert rewrite.count(*REPEATS) == 0


@every_dialect
@pytest.mark.parametrize("mask_shape", [None, (1, 64), (2, 64), (2, 1, 1, 64), (2, 6, 2, 64), "causal"])
def test_grouped_attention_does_not_copy_its_cache(dialect, mask_shape):
    def attend(q, k, v, *mask):
        k, v = k.repeat_interleave(3, 1), v.repeat_interleave(3, 1)
        return F.scaled_dot_product_attention(q, k, v, *mask, is_causal=mask_shape == "causal")

    masks = [randn(*mask_shape) > 0] if isinstance(mask_shape, tuple) else []
    inputs = randn(2, 6, 2, 8), randn(2, 2, 64, 8), randn(2, 2, 64, 8), *masks
    assert_nothing_as_large_as(optimized(attend, *inputs, dialect=dialect, by="repeats"), 2, 6, 64, 8)


def test_the_cache_may_have_any_length():
    def attend(q, k):
        return F.scaled_dot_product_attention(q, k.repeat_interleave(2, 1), k.repeat_interleave(2, 1))

    dynamic = [None, {2: Dim("length", min=2, max=99)}]
    rewrite = optimized(attend, randn(1, 4, 1, 8), randn(1, 2, 40, 8), dynamic=dynamic, by="repeats")
    assert rewrite.count(*REPEATS) == 0


def test_keys_and_values_that_repeat_differently_stay():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k.repeat_interleave(2, 1), v.repeat(1, 2, 1, 1))

    unchanged(attend, randn(1, 4, 1, 8), randn(1, 2, 40, 8), randn(1, 2, 40, 8), by="repeats")
