"""Faults that random programs found around dynamic sizes."""

import pytest
import torch
from torch.export import Dim

import exportslim
from tests.kit import checked, every_dialect, export, optimized, randn

N, K = Dim("n", min=4, max=9), Dim("k", min=4, max=9)


@every_dialect
@pytest.mark.parametrize(
    ("shape_of", "dynamic", "other"),
    [
        (lambda x: x.shape[::-1], {0: N, 1: K}, (5, 7)),
        (lambda x: (6, -1), {0: N}, (5, 6)),
        (lambda x: (2, -1), {0: N}, (7, 6)),
    ],
    ids=["two sizes are equal", "a size equals a number", "a size is even"],
)
def test_a_reshape_owes_nothing_to_what_holds_only_in_the_example(dialect, shape_of, dynamic, other):
    def body(x):
        return x.flatten().clone().view(shape_of(x)).softmax(1)

    program = export(body, randn(6, 6), dialect=dialect, dynamic=[dynamic])
    slim, x = optimized(program, by="no_ops").after, randn(*other)
    for each in [slim] if dialect == "edge" else [slim, slim.run_decompositions()]:
        torch.testing.assert_close(each.module()(x), body(x))


def test_a_permute_that_moves_to_the_end_leaves_its_size_dynamic():
    def body(x, y):
        return x.t().slice_scatter(y.t(), 0, 1, None, 2)

    program = export(body, randn(6, 6), randn(6, 3), dynamic=[{0: N}, {0: N}])
    slim, others = checked(program).after.run_decompositions(), (randn(5, 6), randn(5, 3))
    torch.testing.assert_close(slim.module()(*others), body(*others))


@every_dialect
@pytest.mark.parametrize(
    "body",
    [
        lambda x: x.sin()[x.shape[1] % 2 :],
        lambda x: x.sin()[(x.shape[1] - 7) % 4 % 3 :],
    ],
    ids=["remainder", "nested remainders"],
)
def test_a_returned_slice_that_is_whole_in_the_example_stays(body, dialect):
    program, x = export(body, randn(6, 6), dialect=dialect, dynamic=[{1: N}]), randn(6, 5)
    slim = exportslim.optimize(program).program
    torch.testing.assert_close(slim.module(check_guards=False)(x), body(x))
