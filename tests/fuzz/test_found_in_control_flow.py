"""Faults that random programs found around control flow."""

import torch
from torch.export import Dim

from tests.kit import Model, optimized, randn


def test_a_branch_is_inlined_where_the_branches_name_one_size_differently():
    def body(m, x, y):
        return torch.cond(m.flag, lambda x, y: x + 1, lambda x, y: y * 2, (x, y)) + x

    size = {0: Dim("n", min=4, max=9)}
    model = Model(body, flag=torch.tensor(False))
    rewrite = optimized(model, randn(6, 2), randn(6, 2), dynamic=[size, size], by="control_flow")
    assert not rewrite.count("cond")
    assert torch.equal(rewrite.after.module()(torch.ones(5, 2), torch.ones(5, 2)), torch.full((5, 2), 3.0))
