import torch

import exportslim
from tests.kit import Model, export, randn

CALLS = [(randn(1, 4), torch.tensor([position])) for position in (0, 2, 0)]


def is_updated_in_place(step):
    program = export(Model(step, cache=torch.zeros(3, 4)), *CALLS[0])
    lowered = exportslim.lower(program)
    exportslim.verify(program, lowered, CALLS)
    return b"aten::index_put_" in lowered.buffer


def test_a_cache_is_updated_where_it_lies():
    assert is_updated_in_place(lambda m, x, position: m.cache.index_copy_(0, position, x) @ x.T)


def test_a_cache_whose_old_value_is_read_later_is_copied():
    def step(m, x, position):
        old = m.cache.clone().view(12)
        return m.cache.index_copy_(0, position, x).view(12).cumsum(0) - old

    assert not is_updated_in_place(step)
