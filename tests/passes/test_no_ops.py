import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.kit import Model, checked, every_dialect, optimized, randn, unchanged


@every_dialect
def test_copies_and_idle_operators_go_at_any_size(dialect):
    def model(x):
        y = F.dropout(x.clone().expand(x.shape[0], 4), training=False)[:, :9].contiguous()
        return (y * 1 / 1).to(torch.float32, copy=True).repeat(1, 1).exp()

    rewrite = optimized(model, randn(3, 4), dialect=dialect, dynamic=[{0: Dim("n", max=9)}], by="no_ops")
    assert rewrite.count() - rewrite.count("_assert_tensor_metadata") == 1


@pytest.mark.parametrize(
    "idle",
    [
        lambda x: x - 0,
        lambda x: x + -0.0,
        lambda x: x**1,
        lambda x: torch.ones(4) * x,
        lambda x: F.pad(x, [0, 0]),
        lambda x: x.roll(0, 1),
        lambda x: x.transpose(1, 1),
        lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
        lambda x: F.interpolate(x, size=(3, 4)),
        lambda x: torch.where(torch.ones(4, dtype=torch.bool), x, 0.0),
        lambda x: x.masked_fill(torch.zeros(4, dtype=torch.bool), 1),
    ],
)
def test_an_operator_that_gives_its_operand_goes(idle):
    assert optimized(lambda x: idle(x).exp(), randn(1, 2, 3, 4)).count() == 1


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (lambda x: (x + 0).reciprocal(), torch.tensor([-0.0, 1])),
        (lambda x: (x * 1.0).neg(), torch.arange(3)),
        (lambda x: (x * torch.ones(2, 3)).neg(), randn(3)),
        (lambda x: x.half().float().neg(), randn(3)),
        (lambda x: torch.div(x, 1, rounding_mode="floor").neg(), randn(3)),
    ],
    ids=["sign of zero", "promotion", "broadcast", "rounding", "floor"],
)
def test_an_operator_that_only_seems_idle_stays(model, x):
    unchanged(model, x, by="no_ops")


def test_a_slice_that_is_whole_only_in_the_example_stays():
    assert checked(lambda x: x[:4].exp(), randn(4), dynamic=[{0: Dim("n", min=4, max=9)}]).count("slice") == 1


@every_dialect
def test_only_the_copies_that_keep_memory_apart_stay(dialect):
    def model(m, x):
        y = x.exp()
        return x.clone().clone(), m.table.clone(), y.clone(), y.clone()

    rewrite = optimized(Model(model, table=randn(3)), randn(3), dialect=dialect, by="no_ops")
    assert rewrite.count("clone") == 3 and "sharing memory" in rewrite.reasons("repair")


def test_an_edge_view_that_keeps_a_result_apart_does_not_become_a_clone():
    rewrite = optimized(lambda x: (x.view(9), x[:2].clone().exp()), randn(9), dialect="edge", by="no_ops")
    assert (rewrite.count("view"), rewrite.count("clone")) == (1, 0)


@every_dialect
def test_a_change_of_memory_format_stays(dialect):
    model = lambda x: x.clone().contiguous(memory_format=torch.channels_last).relu()
    assert optimized(model, randn(2, 3, 4, 5), dialect=dialect, by="no_ops").count("clone", "contiguous") == 1


@every_dialect
def test_an_expand_is_left_to_broadcasting(dialect):
    rewrite = optimized(
        lambda x, y: x / y.expand_as(x), randn(4, 3), randn(4, 1), dialect=dialect, by="no_ops"
    )
    assert rewrite.count("expand", "expand_as") == 0


def test_an_expand_that_sets_the_results_shape_or_dtype_stays():
    unchanged(lambda x, y: x + y.expand(4, 3), randn(3), randn(1, 3), by="no_ops")
    unchanged(lambda x, y: x + y.expand(3), randn(3), randn().double(), by="no_ops")
