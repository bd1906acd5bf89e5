"""Faults that random programs found around control flow."""

import torch
from torch.export import Dim

from tests.kit import Model, optimized, randn, weight

cond, map_impl = torch.ops.higher_order.cond, torch.ops.higher_order.map_impl


def test_a_branch_is_inlined_where_the_branches_name_one_size_differently():
    def body(m, x, y):
        return torch.cond(m.flag, lambda x, y: x + 1, lambda x, y: y * 2, (x, y)) + x

    size = {0: Dim("n", min=4, max=9)}
    model = Model(body, flag=torch.tensor(False))
    rewrite = optimized(model, randn(6, 2), randn(6, 2), dynamic=[size, size], by="control_flow")
    assert not rewrite.count("cond")
    assert torch.equal(rewrite.after.module()(torch.ones(5, 2), torch.ones(5, 2)), torch.full((5, 2), 3.0))


def test_a_write_that_stays_inside_a_body_leaves_its_weights_constant():
    def body(m, x):
        return map_impl(lambda row, w: ((row * (w * 2)).relu_(),), [x], [m.w])

    rewrite = optimized(Model(body, w=weight(3)), randn(2, 3), by="folding")
    assert rewrite.count("mul") == 1


def test_a_cond_is_inlined_once_its_channels_last_operand_is_gone():
    def body(m, x, image):
        return cond(m.flag, lambda x, _: (x + 1,), lambda x, _: (x * 2,), (x, image))

    image = randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    rewrite = optimized(Model(body, flag=torch.tensor(True)), randn(3), image, by="control_flow")
    assert rewrite.count() == rewrite.count("add") == 1
