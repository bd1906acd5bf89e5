"""A cache is taken to its last slot, or is listed as unchecked."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import exportslim
from exportslim import VerificationError
from tests.kit import Model, export, needs_executorch, randn

SLOTS = 100


def decoder(visible=SLOTS, dialect="aten", count=1):
    def body(m, tokens, positions):
        m.cache.index_copy_(1, positions, m.table(tokens))
        is_seen = torch.arange(SLOTS) <= positions.clamp(max=visible - 1)[:, None]
        return is_seen.float() @ m.cache

    torch.manual_seed(0)
    model = Model(body, table=nn.Embedding(5, 4), cache=torch.zeros(1, SLOTS, 4))
    length = Dim("length", max=8)
    dynamic = [{1: length}, {0: length}] if count > 1 else None
    return export(model, torch.full((1, count), 4), torch.arange(count), dialect=dialect, dynamic=dynamic)


def ring(slots, wraps_at=None):
    def body(m, x):
        m.history.index_copy_(0, m.count % (wraps_at or slots), x)
        m.count.add_(1)
        return x + 1

    return export(Model(body, history=torch.zeros(slots, 4), count=torch.zeros(1).long()), randn(1, 4))


@pytest.mark.parametrize(("dialect", "count"), [("aten", 1), ("core", 3)])
def test_a_fault_in_the_last_slot_is_found(dialect, count):
    program = decoder(dialect=dialect, count=count)
    assert not exportslim.verify(program, program).unchecked
    with pytest.raises(VerificationError, match=f"inputs_1 moved by {SLOTS - count}, output differs"):
        exportslim.verify(program, decoder(SLOTS - 1, dialect, count))


def test_the_slots_that_given_calls_miss_are_listed():
    program = decoder()
    checked = exportslim.verify(program, program, (torch.tensor([[1]]), torch.tensor([7])))
    assert checked.unchecked == (
        "The calls do not reach both ends of: state cache (slots 7 to 7 of 100 on axis 1)",
    )


def test_state_that_counts_its_calls_is_filled_if_it_is_short_and_listed_if_it_is_long():
    with pytest.raises(VerificationError, match="In call 9, on further calls that fill the state"):
        exportslim.verify(ring(9), ring(9, wraps_at=8))
    (gap,) = exportslim.verify(ring(500), ring(500, wraps_at=499)).unchecked
    assert gap.endswith("state history (slots 0 to 65 of 500 on axis 0)")


def test_state_that_no_call_changes_is_listed():
    program = export(
        Model(lambda m, x: m.peak.copy_(m.peak.maximum(x)) * 1, peak=torch.ones(3) * 9), randn(3)
    )
    assert exportslim.verify(program, program).unchecked == ("No call changed: state peak",)


@needs_executorch
def test_the_runtime_reaches_the_last_slot_too():
    from executorch.exir import ExecutorchBackendConfig
    from executorch.exir.passes import MemoryPlanningPass

    methods = {"right": decoder(), "short": decoder(SLOTS - 1)}
    by_name = ExecutorchBackendConfig(memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=True))
    lowered = exportslim.lower(methods, backend_config=by_name)
    checked = exportslim.verify(methods, lowered)
    assert "right: inputs_1 moved by 99" in checked.calls
    assert checked.unchecked[-1] == "Each method ran alone, so none saw another's writes to: state cache"
    with pytest.raises(VerificationError, match=r"^short: .* moved by 99"):
        exportslim.verify(dict.fromkeys(methods, decoder()), lowered, bisect=False)
