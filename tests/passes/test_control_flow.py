import dataclasses

import pytest
import torch

import exportslim
from exportslim.graph.control_flow import flows_in
from tests.flows import cond, mapped, repeat, scan
from tests.kit import Model, count, every_dialect, optimized, randn, unchanged, weight

UNROLLING = dataclasses.replace(exportslim.get_target("generic"), extra_passes=frozenset({"unrolling"}))


def in_bodies(rewrite, name):
    return sum(count(body, name) for flow in flows_in(rewrite.after.graph_module) for body in flow.bodies)


@every_dialect
def test_a_cond_on_a_constant_is_inlined_with_the_loop_in_it(dialect):
    model = Model(
        lambda m, x: cond(m.flag.sum() > 0, torch.sin, lambda x: mapped(torch.cos, x), x), flag=-torch.ones(2)
    )
    rewrite = optimized(model, randn(2, 3), dialect=dialect, by="control_flow")
    assert [rewrite.count(name) for name in ("cond", "sin", "map_impl")] == [0, 0, 1]


def test_a_cond_on_a_buffer_that_is_written_stays():
    model = Model(lambda m, x: cond(m.calls.add_(1) > 1, torch.sin, torch.cos, x), calls=torch.zeros(()))
    assert unchanged(model, randn(3)).count("cond") == 1


@every_dialect
def test_invariant_work_leaves_a_loop(dialect):
    body = lambda total, row, y: (total + row * y.exp().sin(), total.cos())
    model = lambda x, xs, y: scan(body, [x], xs, y)
    rewrite = optimized(model, randn(3), randn(4, 3), randn(3), dialect=dialect, by="control_flow")
    assert [in_bodies(rewrite, name) for name in ("exp", "sin", "cos")] == [0, 0, 1]


def test_invariant_work_leaves_nested_loops_that_may_run_no_trip():
    model = lambda n, x, y: repeat(n, lambda x, y: mapped(lambda row, y: row + y.exp(), x, y), [x], y)[0]
    calls = [(torch.tensor(n), randn(2, 3), randn(3)) for n in (2, 0)]
    rewrite = optimized(model, *calls[0], calls=calls, by="control_flow")
    assert (rewrite.count("exp"), in_bodies(rewrite, "exp")) == (1, 0)


def test_invariant_work_that_could_fail_stays_in_the_loop():
    model = lambda n, x, y, i: repeat(n, lambda x, y, i: x + y.index_select(0, i), [x], y, i)[0]
    calls = [(torch.tensor(n), randn(1), randn(3), torch.tensor([i])) for n, i in ((2, 1), (0, 99))]
    assert "could fail" in unchanged(model, *calls[0], calls=calls).reasons("control_flow")


def test_a_draw_is_made_in_every_trip():
    unchanged(lambda xs, y: mapped(lambda row, y: row + torch.rand_like(y), xs, y), randn(2, 3), randn(3))


def test_work_does_not_leave_a_branch():
    unchanged(lambda x, y: cond(x.sum() > 0, lambda x, y: x + y.exp(), torch.mul, x, y), randn(3), randn(3))


def layers(depth):
    body = lambda x, w: ((x @ w).tanh(), x.sum())
    return Model(lambda m, x: scan(body, [x], m.stack), stack=weight(depth, 4, 4))


@every_dialect
def test_a_short_scan_over_stacked_weights_is_unrolled_and_stores_them_once(dialect):
    rewrite = optimized(layers(3), randn(2, 4), dialect=dialect, target=UNROLLING, by="unrolling")
    assert (rewrite.count("scan"), rewrite.count("tanh")) == (0, 3)
    assert sum(t.numel() for t in (rewrite.after.state_dict | rewrite.after.constants).values()) == 3 * 16


def test_a_long_scan_is_not_unrolled():
    assert "too long" in unchanged(layers(100), randn(2, 4), target=UNROLLING).reasons("unrolling")


def under_no_grad(x):
    with torch.enable_grad():
        return x.exp() * x.exp()


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return x @ x


@pytest.mark.parametrize("region", [under_no_grad, under_autocast])
def test_another_higher_order_operator_passes_through_unharmed(region):
    with torch.no_grad():
        rewrite = optimized(lambda x: region(x.sin() + x.sin())[:1], randn(3, 3), by="duplicates")
    assert rewrite.count("wrap_with_set_grad_enabled", "wrap_with_autocast") == 1
