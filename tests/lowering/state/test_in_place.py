import pytest
import torch

import exportslim
from tests.kit import Model, export, needs_executorch, randn
from tests.lowering.running import assert_runs_like

pytestmark = needs_executorch
T = torch.tensor


def in_place_updates(step, calls, buffers, **options):
    """Lower the step, check it against eager, and count its updates in place."""
    from executorch.exir._serialize._program import deserialize_pte_binary

    model = Model(step, **{name: torch.zeros(3, 4) for name in buffers})
    lowered = exportslim.lower(export(model, *calls[0]), "portable", **options)
    assert_runs_like(model, lowered.buffer, calls)
    plan = deserialize_pte_binary(lowered.buffer).program.execution_plan[0]
    called = [getattr(step.instr_args, "op_index", None) for step in plan.chains[0].instructions]
    return sum(plan.operators[index].name == "aten::index_put_" for index in called if index is not None)


def test_each_update_that_the_kernel_can_take_is_in_place():
    def step(m, x, at):
        m.a.index_copy_(0, at.abs(), x)
        m.b[at] = x[0]  # a broadcast row, at a position that may be negative
        m.b[:, at] = x[:, :1] * 2  # a second update of one buffer
        m.c[at.view(1, 1)] = x
        m.d[1:2] = x
        m.e[at, at] = x[0, :1]
        m.f.index_add_(0, at.abs(), x)
        return torch.stack([m.a, m.b, m.c, m.d, m.e, m.f])

    calls = [(randn(1, 4), T([position])) for position in (0, -1, 1)]
    assert in_place_updates(step, calls, "abcdef") == 5


@pytest.mark.parametrize("options", [{"run_reinplace_pass": True}, {"do_quant_fusion_and_const_prop": True}])
def test_a_configuration_of_the_users_changes_nothing(options):
    from executorch.exir import ExecutorchBackendConfig

    def step(m, x, at):
        m.a[at] = x
        m.b[at, at] = x[0, :1]
        return m.a + m.b

    calls = [(randn(1, 4), T([position])) for position in (0, 2)]
    assert in_place_updates(step, calls, "ab", backend_config=ExecutorchBackendConfig(**options)) == 1


def test_a_buffer_whose_old_value_is_still_needed_is_copied():
    def step(m, x, at):
        old = m.a.clone().view(12)
        later = m.a.index_copy_(0, at[:1], x).view(12).cumsum(0) - old
        m.b.copy_(m.b.index_put((at,), m.b))
        return later, m.b + 1

    calls = [(randn(1, 4), T(order)) for order in ([0, 1, 2], [2, 0, 1])]
    assert in_place_updates(step, calls, "ab") == 0
