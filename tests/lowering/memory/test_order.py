import dataclasses
import itertools
import random

import pytest
import torch

import exportslim
from exportslim.graph.nodes import placeholders
from exportslim.lowering.memory.order import order_for_least_peak, peak_bytes
from tests.kit import needs_executorch, randn
from tests.lowering.running import lower_and_check


def random_graph(seed):
    choices, graph = random.Random(seed), torch.fx.Graph()
    nodes = [graph.placeholder("x")]
    for _ in range(6):
        nodes.append(graph.call_function(torch.ops.aten.cat.default, (choices.choices(nodes, k=2),)))
    for node in nodes:
        node.meta["val"] = torch.empty(choices.randint(1, 50))
    graph.output(tuple(node for node in nodes if not node.users))
    return graph, nodes


def peak_of(order, results):
    alive = lambda x, at: x in results or any(user in order[at:] for user in x.users)
    return max(
        sum(x.meta["val"].nbytes for x in order[: at + 1] if alive(x, at)) for at in range(1, len(order))
    )


@pytest.mark.parametrize("seed", range(12))
def test_the_order_is_the_best_of_all(seed):
    graph, (x, *calls) = random_graph(seed)
    orders = ([x, *order] for order in itertools.permutations(calls))
    valid = [
        o for o in orders if all(o.index(y) < at for at, call in enumerate(o) for y in call.all_input_nodes)
    ]
    least = min(peak_of(order, graph.output_node().all_input_nodes) for order in valid)
    was_worse = peak_bytes(graph, [x]) > least
    assert order_for_least_peak(graph, placeholders(graph), ()) == was_worse
    graph.lint()
    assert peak_bytes(graph, [x]) == least


@needs_executorch
def test_the_file_plans_less_memory_and_gives_the_same():
    def model(x):
        wide = [(x + step).repeat(64, 1) for step in range(1, 4)]
        return sum(each.cumsum(0).amax(0) for each in wide)

    target = dataclasses.replace(exportslim.get_target("portable"), saves_memory=True)
    facts = lower_and_check(model, [(randn(1, 16),)], target).report.lowering
    assert facts.planned_bytes < 0.6 * facts.stock.planned_bytes
