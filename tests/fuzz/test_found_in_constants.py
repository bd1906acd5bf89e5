"""Faults that random programs found in the handling of constants."""

import torch

from tests.kit import Model, optimized, randn, weight


def test_a_constant_of_one_element_may_have_any_stride():
    model = Model(lambda m, x: x * m.w[:, 1] * m.one, w=weight(1, 3), one=torch.ones(1, 3)[:, 1])
    assert optimized(model, randn(4), by="folding").count("select", "mul") == 1


def test_a_constant_that_is_read_only_for_its_shape_folds_away_with_its_reader():
    model = Model(lambda m, x: x + torch.full_like(m.w.t().repeat(8, 1), 2).sum(), w=weight(2, 3))
    rewrite = optimized(model, randn(4), by="folding")
    assert rewrite.count() == 1
    assert not rewrite.after.state_dict
