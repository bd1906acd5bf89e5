import pytest
import torch

import exportslim
from exportslim.runtime import LoadedMethod
from tests.kit import Model, export, needs_executorch, randn
from tests.lowering.running import assert_runs_like, loaded_twice, lower_and_check

pytestmark = needs_executorch


def test_a_written_buffer_starts_as_it_was_exported():
    x = torch.zeros(2)
    program = export(Model(lambda m, x: x + m.calls.add_(1), calls=torch.full((1,), 5.0)), x)
    method = LoadedMethod(exportslim.lower(program).buffer)
    assert [method(x)[0].tolist() for _ in range(2)] == [[6, 6], [7, 7]]


def test_two_buffers_change_places():
    def swap(m, x):
        held = m.a.clone()
        m.a.copy_(m.b)
        m.b.copy_(held)
        return x + m.a - 2 * m.b

    x = torch.zeros(1)
    program = export(Model(swap, a=torch.tensor([1.0]), b=torch.tensor([10.0])), x)
    method = LoadedMethod(exportslim.lower(program).buffer)
    assert [method(x)[0].item() for _ in range(3)] == [8, -19, 8]


def counter(start):
    return export(Model(lambda m, x: m.count.add_(x) * 1, count=torch.full((1,), start)), torch.ones(1))


def test_a_plan_that_would_lose_a_first_value_is_refused():
    from executorch.exir import ExecutorchBackendConfig
    from executorch.exir.passes import MemoryPlanningPass

    def lower(start):
        planner = MemoryPlanningPass(alloc_mutable_buffers=False)
        config = ExecutorchBackendConfig(memory_planning_pass=planner, emit_mutable_buffer_names=True)
        return exportslim.lower({"a": counter(start), "b": counter(start)}, "portable", backend_config=config)

    assert b"count" in lower(0.0).buffer
    with pytest.raises(exportslim.InputError, match=r"'count'.*alloc_mutable_buffers"):
        lower(10.0)


@pytest.mark.parametrize("lengths", [[1], [3, 1500, 1024], [(1 << 21) + 77, 1 << 20, 5]])
def test_zeros_start_at_zero_on_used_memory_and_take_no_room_in_the_file(lengths):
    def body(m, x):
        return [buffer.add_(x).amax() for buffer in m.buffers()]

    state = {f"b{n}": torch.zeros(length, dtype=torch.int8) for n, length in enumerate(lengths)}
    x = torch.ones(1, dtype=torch.int8)
    lowered = exportslim.lower(export(Model(body, **state), x), "portable")
    assert len(lowered.buffer) < 10_000
    assert not any("full" in name or "fill" in name for name in lowered.report.lowering.kernels)
    method = loaded_twice(lowered.buffer, x)
    assert [[int(y) for y in method(x)] for _ in range(2)] == [[n] * len(lengths) for n in (1, 2)]


def test_a_loop_runs_right_behind_a_prologue():
    def body(m, x):
        steps, _ = torch.while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, x * 2), (torch.tensor(0), x))
        return m.count.add_(steps) * 1

    lower_and_check(Model(body, count=torch.zeros(1)), [(randn(2),)] * 3, "portable")


def test_a_named_buffer_that_equals_a_weight_starts_right():
    from executorch.exir import ExecutorchBackendConfig

    def step(m, x):
        return torch.atan2(m.count.add_(x), m.other) + torch.atan2(m.count, m.same)

    other, same = (torch.nn.Parameter(torch.full((4,), value)) for value in (3.0, 7.0))
    model = Model(step, other=other, same=same, count=torch.full((4,), 7.0))
    config = ExecutorchBackendConfig(emit_mutable_buffer_names=True)
    lowered = exportslim.lower(export(model, torch.ones(4)), "portable", backend_config=config)
    assert_runs_like(model, lowered.buffer, [(torch.ones(4),)] * 2)


def test_a_write_through_an_alias_that_no_schema_declares_is_kept():
    def body(m, x):
        m.total.type_as(x).add_(x)
        return m.total * 2

    lower_and_check(Model(body, total=torch.zeros(4)), [(randn(4),) for _ in range(3)])
