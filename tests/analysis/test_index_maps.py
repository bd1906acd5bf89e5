import pytest
import torch

from exportslim.analysis.index_maps import Factor, IndexMap, map_of
from tests.kit import calls, export

X = torch.arange(24.0).view(2, 3, 4)


def chain_map(function):
    return map_of(calls(export(function, X)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.permute(2, 0, 1).reshape(8, 3).t(),
        lambda x: x[:, None].expand(2, 5, 3, 4).transpose(0, 1).flatten(2),
        lambda x: x.repeat(2, 1, 2, 1),
        lambda x: x.repeat_interleave(3, 1).mT,
        lambda x: torch.channel_shuffle(x.view(2, 6, 2), 2),
    ],
)
def test_a_map_visits_the_elements_that_its_chain_gives(function):
    extents, steps = zip(*chain_map(function).factors, strict=True)
    assert torch.equal(X.as_strided(extents, steps).flatten(), function(X).flatten())


def test_a_chain_that_cuts_through_a_factor_has_no_map():
    assert chain_map(lambda x: x.view(6, 4).t().reshape(6, 4).t()) is None


def test_a_shuffle_is_a_reordering_of_one_axis():
    dim, positions = chain_map(lambda x: x.view(2, 3, 2, 2).mT.reshape(2, 3, 4)).as_reordering([2, 3, 4])
    assert (dim, positions.tolist()) == (2, [0, 2, 1, 3])
    assert chain_map(lambda x: x.mT).as_reordering([2, 3, 4]) is None


def test_an_axis_too_long_to_list_is_no_reordering():
    side = 2**20  # its square would take terabytes
    transposed = IndexMap.of([Factor(side, 1), Factor(side, side)])
    assert transposed.as_reordering([side * side]) is None
