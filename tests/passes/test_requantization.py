import pytest
import torch

from tests.kit import every_dialect, optimized, randn, unchanged
from tests.quantizing import DQ, Q, codes, dq, q


@every_dialect
def test_movement_between_equal_parameters_moves_the_integers(dialect):
    model = lambda x: q(dq(x).t().reshape(2, 6)[:, 1::2])
    assert optimized(model, codes(3, 4), dialect=dialect, by="requantization").count(Q, DQ) == 0


@pytest.mark.parametrize(
    "model",
    [
        lambda x: q(dq(x), 0.1),
        lambda x: q(dq(x, limits=(-127, 127, torch.int8)), limits=(-127, 127, torch.int8)),
        lambda x: q(dq(x, 1e38), 1e38),
    ],
    ids=["another scale", "a narrower range", "a scale that overflows"],
)
def test_a_requantization_that_changes_codes_stays(model):
    unchanged(model, torch.arange(-128, 128).to(torch.int8))


def test_a_cat_joins_integers_where_the_target_moves_them():
    model = lambda x, y: q(torch.cat([dq(x), y, dq(x)], 1))
    rewrite = optimized(model, codes(3, 4), randn(3, 2), by="requantization")
    assert (rewrite.shapes(Q), rewrite.count(DQ)) == ([(3, 2)], 0)
    unchanged(model, codes(3, 4), randn(3, 2), target="xnnpack-stock", by="requantization")


def test_a_cat_that_rescales_its_parts_stays_one_qdq_pattern():
    unchanged(lambda x, y: q(torch.cat([dq(x, 0.1), dq(y, 0.2)])), codes(3, 4), codes(3, 4))


def test_quantizing_and_dequantizing_rounds_and_so_stays():
    unchanged(lambda x: dq(q(x)), randn(5))


def test_a_backend_that_moves_no_bare_integers_gets_its_qdq_pattern_back():
    rewrite = optimized(
        lambda x: q(dq(q(dq(q(x.exp())).t())).t()[:, ::2]), randn(4, 6), target="xnnpack-stock"
    )
    assert all(node.args[0].meta["val"].is_floating_point() for node in rewrite.calls("slice"))
    assert rewrite.count("t", "permute") == 0
