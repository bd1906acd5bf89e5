"""However a cache is written, a step copies none of it."""

import pytest
import torch

from tests.kit import Model, needs_executorch, randn
from tests.lowering.running import lower_and_check

pytestmark = needs_executorch

BATCH, HEADS, LENGTH, DEPTH = 2, 3, 256, 8


def rows_apart(m, x, positions):
    m.cache[torch.arange(BATCH)[:, None], :, positions] = x.transpose(1, 2)


def rows_together(m, x, positions):
    m.cache[:, torch.arange(HEADS)[:, None], positions[:1] - LENGTH] = x


def broadcast_value(m, x, positions):
    m.cache[torch.arange(BATCH), :, positions[:, 0]] = x[0, 0, 0]


def scattered_rows(m, x, positions):
    m.cache.scatter_(2, positions[:, None, :, None].expand_as(x), x)


def scattered_elements(m, x, positions):
    m.cache.scatter_(2, (positions[:, None, :, None] + torch.arange(DEPTH) * 7) % LENGTH, x[:, :1])


@pytest.mark.parametrize(
    "write", [rows_apart, rows_together, broadcast_value, scattered_rows, scattered_elements]
)
def test_an_update_by_several_indices_is_in_place(write):
    def step(m, x, positions):
        write(m, x, positions)
        return m.cache @ m.probe

    model = Model(step, cache=randn(BATCH, HEADS, LENGTH, DEPTH), probe=randn(DEPTH, 1))
    calls = [(randn(BATCH, HEADS, 2, DEPTH), torch.randperm(LENGTH)[:4].view(BATCH, 2)) for _ in range(3)]
    assert lower_and_check(model, calls).report.lowering.planned_bytes < 1.5 * model.cache.nbytes


def test_a_slice_of_the_cache_may_have_a_view_among_other_readers():
    def step(m, x, positions):
        rows_apart(m, x, positions)
        first = m.cache[:, :1]
        return first.view(BATCH, LENGTH * DEPTH) * 2, first.sum(2)

    model = Model(step, cache=randn(BATCH, HEADS, LENGTH, DEPTH))
    calls = [(randn(BATCH, HEADS, 2, DEPTH), torch.randperm(LENGTH)[:4].view(BATCH, 2)) for _ in range(3)]
    lower_and_check(model, calls)


def test_one_buffer_for_all_the_layers_is_updated_in_place():
    def step(m, x, positions):
        for layer in (0, -1):
            m.cache[layer, 0].index_copy_(0, positions, x)
            m.cache[layer][1][positions] = x.cos()
            x = (x @ m.cache[layer, 0].T).softmax(-1) @ m.cache[layer % 2, 1]
        return x

    model = Model(step, cache=randn(2, 2, LENGTH, DEPTH))
    lowered = lower_and_check(model, [(randn(1, DEPTH), torch.tensor([n])) for n in (0, 255, 0)])
    assert lowered.report.lowering.planned_bytes < 1.2 * model.cache.nbytes
