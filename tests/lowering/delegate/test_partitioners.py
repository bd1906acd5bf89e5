import pytest
import torch
from torch import nn
from torch.export.graph_signature import InputKind

from exportslim.graph.nodes import name_of, placeholders
from tests.kit import Model, randn
from tests.lowering.running import both_signs, lower_and_check, stock_partitioner, undelegated

interface = pytest.importorskip("executorch.exir.backend.partitioner")


class Onlooker(interface.Partitioner):
    """Takes nothing, and records what kind of input each product reads."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def partition(self, program):
        specs = [node.meta["input_spec"] for node in placeholders(program.graph)]
        assert specs == program.graph_signature.input_specs
        for node in program.graph.nodes:
            if name_of(node) in ("mm", "mul"):
                self.seen.append([operand.meta["input_spec"].kind for operand in node.args])
        return interface.PartitionResult(program, {})


def test_any_partitioner_sees_weights_and_literals_in_bodies_with_fresh_specs():
    body = lambda m, x: torch.cond(
        x.sum() > 0, lambda v: v @ m.w, lambda v: v * torch.tensor([1.0, 2, 3, 4]), (x,)
    )
    onlooker = Onlooker()
    lower_and_check(
        Model(body, w=nn.Parameter(randn(4, 4))), both_signs(3, 4), "portable", partitioner=onlooker
    )
    assert onlooker.seen == [
        [InputKind.USER_INPUT, kind] for kind in (InputKind.PARAMETER, InputKind.CONSTANT_TENSOR)
    ]


def test_a_result_and_its_copy_both_leave_a_delegate():
    def body(m, x):
        y = m.fc(x)
        copy = y.clone()
        return y, copy, copy.sigmoid(), x.clone()

    model = Model(body, fc=nn.Linear(4, 4))
    assert undelegated(lower_and_check(model, both_signs(3, 4), partitioner=stock_partitioner())) == {"clone"}
    assert undelegated(lower_and_check(model, both_signs(3, 4))) <= {"clone"}
