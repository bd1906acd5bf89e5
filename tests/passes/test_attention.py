import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.kit import Model, every_dialect, optimized, randn, unchanged

attend = F.scaled_dot_product_attention


def operands(keys=7, heads=4):
    return randn(2, 4, 5, 8), randn(2, heads, keys, 8), randn(2, heads, keys, 6)


def opened(model, *inputs, **options):
    rewrite = optimized(model, *inputs, target="xnnpack", by="attention", **options)
    assert rewrite.count("scaled_dot_product_attention", "logical_not") == 0
    return rewrite


def with_an_empty_row(additive):
    visible = torch.rand(2, 1, 5, 7) > 0.3
    visible[0, 0, 2] = False
    return randn(2, 1, 5, 7).masked_fill(~visible, -torch.inf) if additive else visible


@every_dialect
def test_attention_without_a_mask_has_no_guard(dialect):
    assert (
        opened(lambda *qkv: attend(*qkv, scale=0.3), *operands(), dialect=dialect).count("any", "where") == 0
    )


@every_dialect
@pytest.mark.parametrize("additive", [False, True])
def test_a_fully_masked_row_still_gives_zeros(dialect, additive):
    inputs = *operands(), with_an_empty_row(additive)
    rewrite = opened(attend, *inputs, dialect=dialect)
    assert rewrite.shapes("any") == [(2, 1, 5, 1)]
    assert not rewrite.after.module()(*inputs)[0, :, 2].any()


@every_dialect
def test_a_constant_mask_leaves_no_guard_to_run(dialect):
    model = Model(lambda m, *qkv: attend(*qkv, m.mask), mask=with_an_empty_row(False))
    assert opened(model, *operands(), dialect=dialect).count("any", "where") == 0


def test_layers_share_the_guard_of_one_mask():
    twice = lambda q, k, v, mask: attend(attend(q, k, k, mask), k, v, mask)
    assert opened(twice, *operands(), with_an_empty_row(False)).count("any") == 1


def test_causal_attention_of_any_length_has_no_guard():
    dynamic = [{2: Dim("length", min=2, max=64)}]
    assert (
        opened(lambda x: attend(x, x, x, is_causal=True), randn(1, 2, 9, 8), dynamic=dynamic).count("any")
        == 0
    )


def test_grouped_heads_are_not_repeated():
    rewrite = opened(lambda *qkv: attend(*qkv, enable_gqa=True), *operands(keys=64, heads=2))
    assert rewrite.count("expand") == 0


def test_half_precision_keeps_its_guard_and_says_why():
    rewrite = unchanged(attend, *(x.half() for x in operands()), target="xnnpack-stock", by="attention")
    assert "could overflow" in rewrite.reasons("attention")


def test_a_guard_on_scores_of_unknown_origin_stays():
    scores = randn(3, 4)
    scores[1] = -torch.inf
    safe_softmax = lambda x: torch.ops.aten._safe_softmax(x, -1)
    unchanged(safe_softmax, scores, dialect="core", target="xnnpack", by="attention")


def test_repeated_heads_leave_the_mask_its_size():
    def grouped(q, k, v, mask):
        return attend(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), mask)

    rewrite = opened(grouped, *operands(keys=512, heads=2), torch.rand(5, 512) > 0.3)
    assert rewrite.count("expand", "repeat_interleave") == 0
