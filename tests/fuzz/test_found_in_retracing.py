"""Faults that random programs found at the borders of control flow: torch could not retrace the result."""

import pytest
import torch

from tests.fuzz.vocabulary import fresh
from tests.kit import Model, optimized, randn, weight

flow = torch.ops.higher_order


def decomposes(model, *inputs):
    rewrite = optimized(model, *inputs)
    expected = rewrite.before.module()(*inputs)
    torch.testing.assert_close(rewrite.after.run_decompositions().module()(*inputs), expected)


@pytest.mark.parametrize("twin", [lambda x: x.clone(), lambda x: x.clone().t()], ids=["equal", "a view"])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, y: flow.cond(x.sum() > 0, lambda a, b: (a @ b,), lambda a, b: (b @ a,), (x, y)),
        lambda x, y: flow.map_impl(lambda a, b: (a @ b,), [x], [y]),
        lambda x, y: flow.map_impl(lambda a, b: (a * b,), [x, y], []),
        lambda x, y: flow.scan(lambda c, a, b: ((c + a) @ b,), [x[0] + 1], [x], (y,)),
        lambda x, y: flow.while_loop(
            lambda c, *_: c.sum() > 99, lambda c, a, b: (c @ a @ b,), (x + 1,), (x, y)
        ),
    ],
    ids=["cond", "map", "map over both", "scan", "while_loop"],
)
def test_operands_stay_as_far_apart_as_torch_needs(call, twin):
    decomposes(lambda x: call(x, twin(x.clone())), randn(3, 3))


@pytest.mark.parametrize(
    "loop",
    [
        lambda c, x: flow.scan(lambda c, row: (c * 1 @ row,), [c], [x[None]], ()),
        lambda c, x: flow.while_loop(lambda c, x: c.sum() > 99, lambda c, x: (c * 1 @ x,), (c,), (x,)),
    ],
    ids=["scan", "while_loop"],
)
def test_a_carry_keeps_the_stride_of_an_axis_of_length_one(loop):
    decomposes(lambda x, y: loop(fresh(x[:1, :3]), y), randn(4, 5), randn(3, 3))


def test_a_branch_returns_no_slice_that_starts_further_in():
    def body(x):
        return flow.cond(x.sum() > 0, lambda x: (fresh(x.cumsum(0)[2:]),), lambda x: (x[2:] * 1 + 1,), (x,))

    decomposes(body, randn(4, 3))


def test_a_folded_constant_has_the_strides_that_its_node_records():
    def body(m, x):
        add = lambda x, w: (fresh(w.permute(1, 0, 2) + x.sum()),)
        return flow.cond(x.sum() > 0, add, lambda x, w: (x + 1,), (x, m.w))

    decomposes(Model(body, w=weight(2, 1, 3)), randn(1, 2, 3))


def test_two_carries_with_no_elements_stay_apart():
    def body(x, rows):
        return flow.scan(lambda a, b, row: (a + row, b * row), [fresh(fresh(x)), fresh(x)], [rows], ())

    decomposes(body, randn(2, 0), randn(3, 2, 0))
