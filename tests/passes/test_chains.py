import random

import pytest
import torch
from torch.export import Dim

from tests.kit import checked, every_dialect, optimized, randn, unchanged

PERMUTES = ("permute", "transpose", "t")


@every_dialect
def test_a_chain_that_comes_back_to_its_start_goes_at_any_size(dialect):
    model = lambda x: x.permute(1, 2, 0).reshape(12, -1).t().reshape(-1, 3, 4).cumsum(1)
    rewrite = optimized(model, randn(5, 3, 4), dialect=dialect, dynamic=[{0: Dim("n", min=2, max=9)}])
    assert rewrite.count() == 1


@pytest.mark.parametrize(
    ("chain", "permutes", "others"),
    [
        (lambda x: x.view(6, 4).view(24).view(4, 6), 0, 1),
        (lambda x: x.view(2, 1, 12).transpose(0, 1), 0, 1),
        (lambda x: x.permute(1, 2, 0).transpose(0, 1), 1, 0),
        (lambda x: x.mT.reshape(2, 2, 2, 3).transpose(0, 2), 1, 1),
        (lambda x: x[None].expand(5, 2, 3, 4)[None].expand(2, 5, 2, 3, 4), 0, 2),
    ],
)
def test_a_chain_becomes_the_least_that_its_index_map_needs(chain, permutes, others):
    rewrite = optimized(lambda x: torch.rand_like(chain(x)) + chain(x), randn(2, 3, 4))
    assert (rewrite.count(*PERMUTES), rewrite.count() - 2) == (permutes, permutes + others)


def test_an_expand_goes_after_the_arithmetic_and_the_permute():
    rewrite = optimized(lambda x: (x.expand(8, 3, 4) * 0.5).mT.cumsum(0), randn(1, 3, 4), by="chains")
    assert [shape[0] for shape in rewrite.shapes("mul")] == [1]


def test_a_chain_with_no_simpler_form_stays():
    unchanged(lambda x: x.t().reshape(6, 4).t().reshape(6, 4), randn(6, 4))


def test_random_chains_keep_their_elements_and_never_gain_a_permute():
    shapes, shortened = [(24,), (4, 6), (6, 4), (2, 3, 4), (2, 1, 12), (2, 2, 2, 3)], 0
    for seed in range(12):

        def chain(x, seed=seed):
            rng = random.Random(seed)
            for _ in range(4):
                x = x.reshape(rng.choice(shapes))
                x = x.permute(rng.sample(range(x.dim()), x.dim()))
            return x

        left = checked(chain, randn(24)).count(*PERMUTES)
        assert left <= 4
        shortened += left < 3
    assert shortened >= 10
