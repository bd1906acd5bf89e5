"""Each weight is once in the file, whoever reads it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exportslim
from tests.kit import Model, export, randn, weight
from tests.lowering.running import assert_runs_like, lower_and_check, undelegated

pytest.importorskip("executorch")

TOKENS = torch.tensor([[1, 5, 999]])
HEADS = {
    "linear": lambda m, x: F.linear(x, m.table.weight),
    "matmul": lambda m, x: x @ m.table.weight.T,
    "two layers": lambda m, x: F.linear(x, m.table.weight, m.bias).relu() + F.linear(x * 2, m.table.weight),
}


@pytest.mark.parametrize("head", HEADS)
def test_a_tied_embedding_is_stored_once(head):
    body = lambda m, tokens: HEADS[head](m, m.table(tokens).tanh() * m.gain)
    model = Model(body, gain=weight(64), table=nn.Embedding(1000, 64), bias=weight(1000))
    lowered = lower_and_check(model, [(TOKENS,)])
    assert undelegated(lowered) == {"embedding"}
    assert len(lowered.buffer) < 1.1 * model.table.weight.nbytes


def test_methods_share_a_weight_that_one_delegates_and_another_does_not():
    table = nn.Embedding(1000, 64)
    models = {
        "embed": Model(lambda m, t: m.table(t), table=table),
        "head": Model(HEADS["linear"], table=table),
    }
    inputs = {"embed": TOKENS, "head": randn(3, 64)}
    lowered = exportslim.lower({name: export(model, inputs[name]) for name, model in models.items()})
    assert len(lowered.buffer) < 1.1 * table.weight.nbytes
    for name, model in models.items():
        assert_runs_like(model, lowered.buffer, [(inputs[name],)], name)


def test_the_file_loads_from_a_path_too(tmp_path):
    from exportslim.runtime import get_runtime

    model = Model(lambda m, t: HEADS["linear"](m, m.table(t)), table=nn.Embedding(1000, 64))
    exportslim.lower(export(model, TOKENS)).save(tmp_path / "tied.pte")
    program = get_runtime().load_program(tmp_path / "tied.pte")
    (got,) = program.load_method("forward").execute([TOKENS])
    torch.testing.assert_close(got, model(TOKENS), atol=1e-4, rtol=1e-4)
