import torch

from tests.kit import every_dialect, optimized, randn, unchanged
from tests.quantizing import DQ, Q, codes, dq, q


def floats(rewrite, *names):
    return [node for node in rewrite.calls(*names) if node.meta["val"].is_floating_point()]


@every_dialect
def test_a_tensor_is_quantized_once_before_it_branches(dialect):
    model = lambda x: (q(x[:4]), q(x[4:].t()), *map(q, x.split(3, dim=1)))
    rewrite = optimized(model, randn(8, 6), dialect=dialect, target="cadence", by="conversions")
    assert rewrite.count(Q) == 1 and not floats(rewrite, "slice", "permute", "t")


def test_a_branch_with_another_scale_is_not_rounded_twice():
    model = lambda x: (q(x[:6]), q(x[6:12]), q(x[12:18]), q(x[18:], 0.2))
    rewrite = optimized(model, randn(24, 6), target="cadence", by="conversions")
    assert rewrite.count(Q) == 2 and not rewrite.count(DQ) and len(floats(rewrite, "slice")) == 1


def test_small_parts_of_a_large_tensor_are_quantized_alone():
    unchanged(lambda x: (q(x[:1]), q(x[32:33])), randn(64, 6), target="cadence", by="conversions")


@every_dialect
def test_each_branch_is_dequantized_after_its_movement(dialect):
    def model(x, w):
        y = dq(x).squeeze(0)
        return y[:6] @ w, y[6:12].sin(), y[12:].t().cos()

    rewrite = optimized(model, codes(1, 18, 3), randn(3, 3), dialect=dialect, target="cadence")
    assert rewrite.count(DQ) == 3 and not floats(rewrite, "slice")


@every_dialect
def test_a_move_is_repeated_where_its_position_is_known(dialect):
    def model(x, position):
        first, row = q(x[:, :7]), position.item()
        torch._check(row >= 0)
        torch._check(row < 9)
        return first, q(x[row]), q(x.t())

    inputs = randn(9, 8), torch.tensor(2)
    assert optimized(model, *inputs, dialect=dialect, target="cadence", by="conversions").count(Q) < 3
