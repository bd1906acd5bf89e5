"""What ``optimize`` promises, in the order of docs/guarantees.md."""

import copy
import dataclasses
import io
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import exportslim
from exportslim import InputError, PassError, optimize
from exportslim.analysis.costs import Costs
from exportslim.backends.registry import GENERIC, PRESETS
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import placeholders, value_of
from tests.kit import Model, calls, checked, count, every_dialect, export, optimized, randn, unchanged, weight

aten = torch.ops.aten


def busy_model():
    """Something for most passes: a write, a duplicate, a fold, permutes that cancel, and a slice."""

    def body(m, x):
        m.seen.add_(1)
        y = m.fc(x.clone()).mT.softmax(1).mT
        return (y.exp() * y.exp() + m.table.sin())[:, -1] * m.seen, x[0]

    return Model(body, fc=nn.Linear(4, 5), table=randn(5), seen=torch.zeros(()))


@pytest.fixture(scope="module")
def busy():
    return export(busy_model(), randn(2, 6, 4), dynamic=[{1: Dim("n", min=2, max=16)}], dialect="core")


def test_outputs_writes_aliases_and_seeded_draws_are_the_same():
    def model(x, y):
        y.mul_(2)
        return torch.rand(3)[:1], x.t(), x.clone(), F.dropout(x.exp() * x.exp()).half(), torch.rand(2)

    assert optimized(model, randn(2, 3), randn(3), by="duplicates").count("rand") == 2


def test_pure_movement_is_exact():
    x = torch.tensor([float("nan"), -0.0, float("inf"), 1e-45] * 6).view(2, 3, 4)
    model = lambda x: torch.cat(x.permute(2, 0, 1).split(2), 0).permute(1, 2, 0)[:, 1:].clone()
    assert torch.equal(optimized(model, x).after.module()(x).view(torch.int32), model(x).view(torch.int32))


def test_the_call_signature_stays_with_keywords_nests_and_numbers():
    class Nested(nn.Module):
        def forward(self, pair, times, *, unused, flag):
            return {"sum": (pair[0].exp() + pair[1]["y"].clone() * times)[:1], "rest": [flag, None, 3]}

    program = torch.export.export(
        Nested(), ((randn(9), {"y": randn(9)}), 3), {"unused": randn(1), "flag": True}
    )
    slim = optimized(program, by="slices").after
    assert slim.call_spec == program.call_spec
    assert slim.graph_signature.user_inputs == program.graph_signature.user_inputs


def test_the_range_of_shapes_stays_and_no_guard_is_added(busy):
    environment = value_of(placeholders(busy.graph)[-1]).fake_mode.shape_env
    guards, slim = list(environment.guards), optimized(busy, calls=[(randn(2, n, 4),) for n in (2, 16)]).after
    assert environment.guards == guards and slim.range_constraints == busy.range_constraints


def test_the_callers_program_is_untouched_and_shares_only_what_nobody_writes():
    model = Model(lambda m, x: m.fc(x.clone()) + m.seen.add_(1), fc=nn.Linear(3, 3), seen=torch.zeros(()))
    program = export(model, randn(2, 3))
    text, metas = str(program), [dict(node.meta) for node in program.graph.nodes]
    slim = optimize(program).program
    slim.module()(randn(2, 3))
    assert count(slim, "clone") == 0 and str(program) == text and program.state_dict["seen"] == 0
    assert [list(node.meta) for node in program.graph.nodes] == [list(meta) for meta in metas]
    assert slim.state_dict["fc.weight"].data_ptr() == program.state_dict["fc.weight"].data_ptr()


def test_the_result_saves_loads_and_decomposes():
    program = export(busy_model(), randn(2, 6, 4), dynamic=[{1: Dim("n", min=2, max=16)}])
    torch.export.save(optimized(program, by="slices").after, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    exportslim.verify(program, loaded.run_decompositions())


def test_the_result_quantizes_as_the_input_did():
    pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    xnnpack = pytest.importorskip("executorch.backends.xnnpack.quantizer.xnnpack_quantizer")
    model = Model(lambda m, x: m.fc(x.clone()).relu_()[:, -1, :3], fc=nn.Linear(4, 8))
    slim = optimized(model, x := randn(2, 6, 4), by="slices").after
    prepared = pt2e.prepare_pt2e(
        slim.module(), xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config())
    )
    prepared(x)
    quantized = pt2e.convert_pt2e(prepared)
    assert all("dequantize" in source.name for source in calls(quantized, "linear")[0].args[:2])
    torch.testing.assert_close(quantized(x), model(x), atol=0.05, rtol=0)


@every_dialect
def test_names_traces_and_backend_metadata_survive(dialect):
    model = Model(lambda m, x: m.norm(x.mT.exp().mT)[:1], norm=nn.LayerNorm(4))
    program = export(model, randn(8, 3, 4), dialect=dialect)
    calls(program, "exp")[0].meta["output_qparams"] = {0: [0.5]}
    rewrite = optimized(program, by="slices")
    assert rewrite.after.dialect == program.dialect and list(rewrite.after.state_dict) == list(
        program.state_dict
    )
    assert all(node.meta["stack_trace"] and node.meta["nn_module_stack"] for node in rewrite.calls())
    assert rewrite.calls("exp")[0].meta["output_qparams"] == {0: [0.5]}


@pytest.mark.parametrize("target", PRESETS.values(), ids=list(PRESETS))
def test_the_result_costs_less_and_a_second_run_changes_nothing(busy, target):
    slim = optimized(busy, target=target).after
    assert Costs(Editor(slim), target.cost).total() < Costs(Editor(busy), target.cost).total()
    assert optimize(slim, target).report.changes == []


def test_another_process_gets_the_same_program_without_executorch(busy, tmp_path):
    torch.export.save(busy, path := tmp_path / "busy.pt2")
    script = (
        "import sys; sys.modules['executorch'] = None; import torch, exportslim;"
        "print(exportslim.optimize(torch.export.load(sys.argv[1])).program.graph)"
    )
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.run(
        [sys.executable, "-c", script, path], env=environment, capture_output=True, check=True
    )
    assert printed.stdout.decode().strip() == str(optimize(torch.export.load(path)).program.graph)


@torch.library.custom_op("pipeline::count", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    return x + torch.arange(x.numel()).view(x.shape) * x.stride(0)


counted.register_fake(torch.empty_like)


def test_an_unknown_operator_is_a_barrier_and_gets_its_operand_as_it_lay():
    model = Model(lambda m, x: (counted(x.t().contiguous()).exp() + counted(m.w))[:1], w=weight(4, 3))
    rewrite = optimized(model, randn(3, 4), by="slices")
    assert (rewrite.shapes("pipeline::count"), rewrite.shapes("exp")) == ([(4, 3)] * 2, [(1, 3)])
    assert "the operator is unknown" in rewrite.reasons("slices")


def test_a_size_that_depends_on_data_is_a_barrier():
    assert (
        optimized(lambda x: x[x.clone() > 0].exp().sum() + x.clone(), randn(9), by="no_ops").count("clone")
        == 0
    )


def test_a_fault_in_a_pass_names_the_pass_and_the_node():
    def faulty(node):
        return 1 / (node.target is not aten.sin.default)

    with pytest.raises(PassError, match=r"'duplicates' failed at node sin .*ZeroDivisionError"):
        optimize(export(lambda x: x.exp().sin(), randn(3)), dataclasses.replace(GENERIC, semantic_key=faulty))


def test_a_pass_can_be_switched_off_and_a_target_can_forbid_a_node():
    program = export(lambda x: x.exp().sin()[:1], randn(9))
    unchanged(program, disable=["slices"])
    target = dataclasses.replace(GENERIC, can_rewrite=lambda node: node.target is not aten.exp.default)
    assert optimized(program, target=target).shapes("exp", "sin") == [(9,), (1,)]


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda program: optimize(program.module()), r"torch\.export\.export"),
        (lambda program: optimize(program, "xnnpak"), "one of: generic, .*xnnpack"),
        (lambda program: optimize(program, disable=["slice"]), "no pass 'slice'. The passes are: dead_code"),
    ],
)
def test_a_wrong_argument_gets_advice(busy, call, advice):
    with pytest.raises(InputError, match=advice):
        call(copy.copy(busy))


def test_passes_that_never_come_to_rest_are_stopped_and_the_report_says_so():
    def restless(context):
        for node in context.candidates(lambda node: node.target is aten.sin.default):
            context.replace(node, context.builder(node).rebuild(node, {}), "built it again")

    target = dataclasses.replace(GENERIC, passes={"restless": restless})
    assert "after 24 rounds" in optimized(lambda x: x.clone().sin(), randn(3), target=target).reasons(
        "fixpoint"
    )


def test_a_repair_that_leaves_work_in_its_last_round_says_so(monkeypatch):
    program = export(
        lambda x: x.clone().contiguous(memory_format=torch.channels_last).exp(), randn(2, 3, 4, 5)
    )
    assert not optimized(program).reasons("fixpoint")
    monkeypatch.setattr("exportslim.driver.manager._MOST_REPAIRS", 1)
    assert "repairing strides" in optimized(program).reasons("fixpoint")


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: torch.cat([x, m.table[:1, :1].expand(x.shape[0], 1)], 1),
        lambda m, x: x + m.table[8 - x.shape[0] : 8][:, :8],
    ],
    ids=["expand", "slices"],
)
def test_a_constant_at_a_dynamic_size_does_not_keep_the_passes_going(body):
    model, dynamic = Model(body, table=randn(256, 256)), ({0: torch.export.Dim("rows", max=6)},)
    assert not checked(model, randn(3, 8), dynamic=dynamic, target="xnnpack").reasons("fixpoint")
