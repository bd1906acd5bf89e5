"""Cached attention on the runtime: right at any position, and blind to the slots that its mask hides."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import exportslim
from exportslim.runtime import LoadedMethod
from tests.kit import Model, export, needs_executorch
from tests.lowering.running import assert_runs_like

pytestmark = needs_executorch

LENGTH, GROUPS, HEADS, DEPTH, WINDOW = 128, 2, 4, 32, 8
LEAST = torch.finfo(torch.float32).min
COUNT = Dim("count", min=1, max=16)


def slots():
    return torch.arange(LENGTH)


def causal(m, positions, padding):
    return slots() <= positions[:, None]


def sliding(m, positions, padding):
    behind = positions[:, None] - slots()
    return (behind >= 0) & (behind < WINDOW)


def padded(m, positions, padding):
    return causal(m, positions, padding) & padding


def fused(q, keys, values, visible):
    return F.scaled_dot_product_attention(q, keys, values, visible, enable_gqa=True)


def by_hand(mask_scores):
    def attend(q, keys, values, visible):
        keys, values = (x.repeat_interleave(HEADS // GROUPS, 1) for x in (keys, values))
        return mask_scores(q @ keys.mT / math.sqrt(DEPTH), visible).softmax(-1) @ values

    return attend


def additive(penalty):
    return lambda q, keys, values, visible: fused(q, keys, values, torch.where(visible, 0.0, penalty))


def cached(mask=causal, attend=fused, batch=1, **constants):
    def step(m, q, k, positions, padding):
        m.keys.index_copy_(2, positions, k)
        m.values.index_copy_(2, positions, k.cos())
        return attend(q, m.keys, m.values, mask(m, positions, padding))

    keys, values = (torch.zeros(batch, GROUPS, LENGTH, DEPTH) for _ in range(2))
    return Model(step, keys=keys, values=values, **constants)


def call(positions, batch=1, hidden=()):
    padding = torch.ones(LENGTH, dtype=torch.bool)
    padding[list(hidden)] = False
    q, k = (torch.randn(batch, heads, len(positions), DEPTH) for heads in (HEADS, GROUPS))
    return q, k, torch.tensor(positions), padding


def one_at_a_time(batch=1):
    """In order, then far ahead, back, repeated, and with every key that a query could see padded."""
    calls = [call([position], batch) for position in (0, 1, 2, 70, LENGTH - 1, 3, 3, 69)]
    return [*calls, call([4], batch, hidden=[0, 2]), call([2], batch, hidden=[0, 1, 2])]


def in_chunks(batch=1):
    calls = [
        call(positions, batch) for positions in ([0, 1, 2], [3], [90, 5, 40], [*range(112, LENGTH)], [4, 5])
    ]
    return [*calls, call([0, 1, 2, 3], batch, hidden=[0, 1])]


def lowered_and_checked(model, calls, **options):
    is_dynamic = len(calls[0][2]) > 1
    dynamic = [{2: COUNT}, {2: COUNT}, {0: COUNT}, None] if is_dynamic else None
    lowered = exportslim.lower(export(model, *calls[0], dynamic=dynamic), **options)
    assert_runs_like(model, lowered.buffer, calls)
    return lowered


def reads(lowered, slot, at, batch=1):
    """Whether a step reads a slot: a NaN there would reach its result even with a weight of zero."""
    method = LoadedMethod(lowered.buffer)
    q, k, *rest = call([slot], batch)
    method(q, k * math.nan, *rest)
    return bool(method(*call([at], batch))[-1].isnan().any())


TRIANGLE = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
FORMS = {
    "causal": cached(),
    "padded": cached(padded),
    "negated": cached(lambda m, positions, _: ~(slots() - positions[:, None] > 0)),
    "rows_of_a_constant": cached(lambda m, positions, _: m.table[positions], table=TRIANGLE),
    "rows_of_a_tril": cached(lambda m, positions, _: torch.ones(LENGTH, LENGTH).tril()[positions] != 0),
    "infinite_penalty": cached(padded, additive(-math.inf)),
    "finite_penalty": cached(padded, additive(LEAST)),
    "filled": cached(padded, by_hand(lambda scores, visible: scores.masked_fill(~visible, -1e9))),
    "capped": cached(padded, by_hand(lambda scores, visible: scores.tanh() * 5 + ~visible * LEAST)),
    "found_by_a_scan": cached(lambda m, positions, padding: slots() // 2 <= positions[:, None] // 2),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_step_reads_no_slot_past_its_position(form):
    lowered = lowered_and_checked(FORMS[form], one_at_a_time())
    assert not reads(lowered, 22, at=20)
    assert reads(lowered, 19, at=20)


def test_a_chunk_of_any_length_is_bounded_too():
    lowered = lowered_and_checked(FORMS["padded"], in_chunks())
    assert not reads(lowered, 21, at=20)
    assert lowered.report.lowering.partitions <= 3


@pytest.mark.parametrize("calls", [one_at_a_time, in_chunks])
def test_a_sliding_window_reads_no_slot_behind_it(calls):
    model = cached(
        lambda m, positions, padding: sliding(m, positions, padding) & padding, additive(LEAST), batch=2
    )
    lowered = lowered_and_checked(model, calls(batch=2))
    assert [reads(lowered, slot, at=50, batch=2) for slot in (42, 43, 51)] == [False, True, False]


@pytest.mark.parametrize(
    "attend",
    [additive(-30.0), by_hand(lambda scores, visible: (scores + ~visible * LEAST).tanh())],
    ids=["mild_penalty", "squashed_penalty"],
)
def test_a_mask_that_leaves_a_key_some_weight_bounds_nothing(attend):
    assert reads(lowered_and_checked(cached(attend=attend), one_at_a_time()), 100, at=20)


def test_a_query_that_is_hidden_before_the_mask_sees_every_key():
    def filled_twice(scores, visible):
        return scores.masked_fill(~visible[:, :1], LEAST).masked_fill(~(visible | (slots() == 0)), LEAST)

    lowered_and_checked(cached(padded, by_hand(filled_twice)), one_at_a_time())


def test_a_head_of_the_cache_is_read_where_it_lies():
    facts = lowered_and_checked(cached(), one_at_a_time()).report.lowering
    caches = 2 * GROUPS * LENGTH * DEPTH * 4
    assert "aten::empty.out" in facts.kernels
    assert facts.planned_bytes < 1.7 * caches  # ExecuTorch 1.4 plans one more tensor, which stays unused
    assert facts.file_bytes < caches / 2


def test_the_bound_holds_under_the_passes_of_a_user():
    lowered = lowered_and_checked(cached(), one_at_a_time(), transform_passes=[lambda module: None])
    assert not reads(lowered, 21, at=20)


def test_the_pass_can_be_switched_off():
    assert reads(lowered_and_checked(cached(), one_at_a_time(), disable=["attention"]), 100, at=20)


@pytest.mark.parametrize("is_named", [False, True])
def test_a_cache_is_stored_head_by_head_unless_a_caller_can_see_it(is_named):
    from executorch.exir import ExecutorchBackendConfig

    def step(m, q, k, positions, padding):
        m.keys[:, positions] = k.transpose(1, 2)
        m.values.index_copy_(1, positions, k.transpose(1, 2).cos())
        return fused(q, m.keys.transpose(1, 2), m.values.transpose(1, 2), causal(m, positions, padding))

    model = Model(
        step, keys=torch.randn(1, LENGTH, GROUPS, DEPTH), values=torch.randn(1, LENGTH, GROUPS, DEPTH)
    )
    config = ExecutorchBackendConfig(emit_mutable_buffer_names=is_named)
    lowered = lowered_and_checked(model, one_at_a_time(), backend_config=config)
    stored = lowered.edge_programs["forward"].state_dict
    assert [x.shape.index(LENGTH) for x in stored.values()] == [1 if is_named else 2] * 2
    assert not reads(lowered, 21, at=20)
