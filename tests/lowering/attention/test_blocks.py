"""A large bound on the number of queries plans little memory, and every length gives eager's result."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import exportslim
from tests.kit import Model, export, needs_executorch, randn
from tests.lowering.running import lower_and_check

pytestmark = needs_executorch

LENGTH = 32768
COUNT = Dim("count", min=1, max=LENGTH - 1)


def is_looped(lowered):
    return any("in a loop over blocks" in change.text for change in lowered.report.changes)


def test_a_cached_decoder_with_grouped_heads():
    def step(m, x, positions):
        q, k, v = m.project(x).unflatten(-1, (8, 8)).transpose(1, 2).split([4, 2, 2], 1)
        m.keys.index_copy_(2, positions, k)
        m.values.index_copy_(2, positions, v)
        visible = torch.arange(LENGTH) <= positions[:, None]
        return F.scaled_dot_product_attention(q, m.keys, m.values, visible, enable_gqa=True)

    caches = {name: torch.zeros(1, 2, LENGTH, 8) for name in ("keys", "values")}
    spans = [(0, 5), (5, 6), (6, 306), (306, 434)]
    calls = [(randn(1, stop - start, 16), torch.arange(start, stop)) for start, stop in spans]
    model = Model(step, project=nn.Linear(16, 64), **caches)
    lowered = lower_and_check(model, calls, dynamic=[{1: COUNT}, {0: COUNT}])
    assert is_looped(lowered) and lowered.report.lowering.planned_bytes < 150e6


@pytest.mark.parametrize("is_causal", [False, True])
def test_self_attention_whose_keys_are_as_many_as_its_queries(is_causal):
    model = Model(lambda m, x: F.scaled_dot_product_attention(x, x.tanh(), x * 2, is_causal=is_causal))
    lowered = lower_and_check(model, [(randn(1, 2, n, 8),) for n in (300, 2, 129)], dynamic=[{2: COUNT}])
    assert is_looped(lowered) and lowered.report.lowering.planned_bytes < 150e6


def test_another_tensor_that_the_bounds_make_huge_is_named():
    program = export(lambda x: (x[:, None] * x).cumsum(0), randn(4), dynamic=[{0: COUNT}])
    with pytest.warns(exportslim.LoweringWarning, match=r"plans 4\.3 GB for the result of"):
        exportslim.lower(program, "portable")
