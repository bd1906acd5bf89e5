import torch

from tests.kit import Model, optimized, randn


def test_a_program_that_writes_may_hold_a_literal_in_a_body():
    def body(m, x):
        m.seen.add_(1)
        return torch.cond(x.sum() > 0, lambda v: v * torch.tensor([1.0, 2.0]), lambda v: v.sin(), (x,))

    assert optimized(Model(body, seen=torch.zeros(2)), randn(3, 2)).count("add_") == 0
