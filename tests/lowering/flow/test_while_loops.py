import importlib
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._higher_order_ops.while_loop import while_loop
from torch.export import Dim

from exportslim import InputError
from tests.kit import Model
from tests.lowering.running import lower_and_check, undelegated

schema = pytest.importorskip("executorch.exir.schema")


def zero():
    return torch.zeros((), dtype=torch.int64)


def trips(*counts):
    return [(torch.randn(3, 4), torch.tensor(count)) for count in counts]


def repeat_layer(m, x, n):
    return while_loop(lambda i, v: i < n, lambda i, v: (i + 1, m.fc(v).tanh()), (zero(), x))


def test_a_loop_makes_any_number_of_trips_with_a_carry_of_dynamic_size():
    calls = [(torch.randn(rows, 4), torch.tensor(count)) for rows, count in ((3, 2), (7, 0), (2, 700))]
    model = Model(repeat_layer, fc=nn.Linear(4, 4))
    lowered = lower_and_check(model, calls, dynamic=[{0: Dim("rows", max=8)}, None])
    assert "addmm" not in undelegated(lowered)
    assert b"exit_unless" not in lowered.buffer


def test_loops_nest():
    def body(m, x, n):
        outer = lambda i, v: (i + 1, repeat_layer(m, v + 1, i)[1])
        return while_loop(lambda i, v: i < n, outer, (zero(), x))[1]

    lower_and_check(Model(body, fc=nn.Linear(4, 4)), trips(3, 0, 4), "portable")


def test_a_test_may_hold_a_branch_and_a_layer():
    def body(m, x, n):
        test = lambda i, v: torch.cond(
            i < n, lambda u: m.fc(u).abs().sum() < 1e3, lambda u: u.sum() > 1e9, (v,)
        )
        return while_loop(test, lambda i, v: (i + 1, v * 3), (zero(), x))

    lower_and_check(Model(body, fc=nn.Linear(4, 4)), trips(3, 0, 50), "portable")


def test_loops_follow_each_other_and_carry_python_ints():
    def body(m, x, n):
        i, v = while_loop(lambda i, v: v.abs().sum() < 10 * n, lambda i, v: (i + 1, v * 2 + i), (0, x))
        return i, while_loop(lambda j, u: j < 3, lambda j, u: (j + 1, m.fc(u)), (0, v))[1]

    lower_and_check(Model(body, fc=nn.Linear(4, 4)), trips(3, 0, 50))


def test_a_loop_that_was_emitted_in_an_unknown_way_is_refused():
    from exportslim.lowering.executorch.patches.while_loops import close_loops

    instructions = [schema.KernelCall(0, [0, 1, 1]), schema.JumpFalseCall(2, 0)]
    chain = schema.Chain([], [], [schema.Instruction(each) for each in instructions], None)
    operators = [schema.Operator("exportslim::exit_unless", "out")]
    plan = schema.ExecutionPlan("forward", None, [], [], [], [chain], operators, [], [])
    with pytest.raises(InputError, match="while_loop cannot be lowered"):
        close_loops(SimpleNamespace(plans=[plan]))


def test_the_example_decodes_until_the_end_token(tmp_path, capsys):
    example = importlib.import_module("examples.greedy_decoder")
    example.main(str(tmp_path / "decoder.pte"))
    texts = [line.partition(" -> ")[2] for line in capsys.readouterr().out.splitlines() if " -> " in line]
    assert texts[0] == "[]"
    assert len({text.count(",") for text in texts}) > 2
