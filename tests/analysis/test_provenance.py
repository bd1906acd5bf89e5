import torch

from exportslim.graph.control_flow import flows_in
from exportslim.graph.nodes import placeholders
from exportslim.passes import get_control_flow_submodules, propagate_input_spec
from tests.flows import cond, mapped, repeat, scan
from tests.kit import Model, every_dialect, export, randn, weight


def specs(body):
    found = [node.meta.get("input_spec", "none") for node in placeholders(body.graph)]
    return [spec if spec == "none" else spec.target or "input" for spec in found]


def bodies(module):
    return [body for _, body, _ in get_control_flow_submodules(module)]


def test_every_body_of_one_graph_is_listed_with_its_name_and_call():
    def model(n, x):
        x = mapped(lambda row: cond(row.sum() > 0, torch.sin, torch.cos, row), x)
        x = scan(lambda c, row: (c + row, c * row), [x[0] + 1], x)[1]
        return cond(n > 0, torch.sin, torch.cos, repeat(n, torch.sin, [x])[0])

    module = export(model, torch.tensor(2), randn(2, 3)).graph_module
    found = get_control_flow_submodules(module)
    assert [call.target.__name__ for *_, call in found] == [
        "map_impl",
        "scan",
        *["while_loop"] * 2,
        *["cond"] * 2,
    ]
    assert all(module.get_submodule(name) is body for name, body, _ in found)


@every_dialect
def test_a_spec_reaches_any_depth_and_nothing_that_is_computed(dialect):
    inner = lambda row, w: cond(
        row.sum() > 0, lambda w, r, y: w * r * y, lambda w, r, y: w + r + y, w, row, w * 2
    )
    program = export(Model(lambda m, x: mapped(inner, x, m.w), w=weight(3)), randn(2, 3), dialect=dialect)
    propagate_input_spec(program)
    (loop,) = bodies(program.graph_module)
    assert specs(program.graph_module) == ["w", "input"] and specs(loop) == ["input", "w"]
    assert [specs(branch) for branch in bodies(loop)] == [["w", "input", "none"]] * 2


def test_a_carry_or_a_row_keeps_a_user_inputs_spec_and_never_a_weights():
    body = lambda a, b, row, w: (a + row, b * w, a * b)
    model = Model(lambda m, x: scan(body, [m.a, x], m.rows, m.w), a=weight(3), rows=randn(2, 3), w=weight(3))
    program = export(model, randn(3))
    propagate_input_spec(program)
    assert specs(bodies(program.graph_module)[0]) == ["none", "input", "none", "w"]


def test_call_sites_that_disagree_clear_a_stale_spec():
    branch = lambda x, w: cond(x.sum() > 0, torch.mul, torch.add, x, w)
    program = export(Model(lambda m, x: (branch(x, m.a), branch(x, m.b)), a=weight(3), b=weight(3)), randn(3))
    propagate_input_spec(program)
    first, second = flows_in(program.graph_module)
    assert specs(first.bodies[0]) == ["input", "a"]
    second.call.update_arg(1, first.call.args[1])
    propagate_input_spec(program)
    assert [specs(body) for body in first.bodies] == [["input", "none"], ["input", "a"]]
