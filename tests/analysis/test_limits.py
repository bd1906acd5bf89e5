import pytest
import torch
from torch.fx import Graph, GraphModule

from exportslim import InputError, optimize
from exportslim.analysis import limits
from tests.kit import Model, count, export, randn, weight


@pytest.mark.parametrize(
    "huge",
    [
        lambda m: torch.arange(10**10).sum(),
        lambda m: (torch.ones(10**5, 1) @ torch.ones(1, 10**5)).sum(),
        lambda m: m.w.expand(10**10, 2).reshape(-1).sum(),
        lambda m: m.w.repeat(10**10).flip(0).sum(),
    ],
)
def test_a_huge_constant_is_left_to_run_time(huge):
    result = optimize(export(Model(lambda m, x: x + huge(m), w=weight(2)), randn(2)))
    assert count(result.program, "sum") == 1
    assert any("over the limit" in note.text for note in result.report.reasons)


def test_a_small_constant_that_takes_hours_to_compute_is_left_to_run_time():
    square = lambda: torch.ones(15_000, 15_000)
    result = optimize(export(lambda x: x + (square() @ square()).sum(), randn(2)))
    assert count(result.program, "matmul") == 1
    assert any("over the limit" in note.text for note in result.report.reasons)


def nested(depth):
    graph = Graph()
    graph.output(())
    module = GraphModule({}, graph)
    if depth:
        module.add_module("body", nested(depth - 1))
    return module


def test_nesting_past_the_limit_is_refused():
    limits.check_limits(nested(limits.DEEPEST_NESTING))
    with pytest.raises(InputError, match="nested more than 32 deep"):
        limits.check_limits(nested(limits.DEEPEST_NESTING + 1))


def test_nodes_past_the_limit_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "MOST_NODES", 3)
    with pytest.raises(InputError, match="4 nodes, over the limit of 3"):
        optimize(export(lambda x: x.sin().cos(), randn(2)))
