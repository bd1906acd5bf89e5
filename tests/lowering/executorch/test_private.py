"""Each private API of ExecuTorch still does what lowering counts on."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import exportslim
from tests.kit import count, export, randn
from tests.lowering.running import stock_partitioner

exir = pytest.importorskip("executorch.exir")


def test_serializing_again_shows_edits_and_nothing_else():
    from exportslim.lowering.executorch.private import serialize_again

    config = exir.ExecutorchBackendConfig()
    emitted = exir.to_edge(export(nn.Linear(4, 4), randn(2, 4))).to_executorch(config)
    assert bytes(serialize_again(emitted, config, {})[0]) == emitted.buffer
    emitted.executorch_program.execution_plan[0].name = "renamed"
    assert b"renamed" in bytes(serialize_again(emitted, config, {})[0])


def test_a_decomposed_program_reaches_the_edge_dialect_as_it_does_by_to_edge():
    from exportslim.lowering.executorch.private import edge_program

    program = export(lambda x: (x.permute(1, 0) * 2).clone(), randn(2, 4)).run_decompositions()
    public = exir.to_edge(program).exported_program()
    direct = edge_program(program, exir.EdgeCompileConfig())
    assert direct.dialect == "EDGE"
    assert [node.target for node in direct.graph.nodes] == [node.target for node in public.graph.nodes]


def test_the_operators_that_executorch_decomposes_are_known():
    from exportslim.lowering.executorch.private import is_decomposed

    assert is_decomposed(torch.ops.aten.silu.default) and is_decomposed(torch.ops.aten.linear.default)
    assert not is_decomposed(torch.ops.aten.add.Tensor)


def test_external_weights_are_saved_beside_the_program(tmp_path):
    model, config = nn.Linear(64, 64), exir.ExecutorchBackendConfig(external_constants=True)
    exportslim.lower(export(model, randn(2, 64)), "portable", backend_config=config).save(tmp_path / "a.pte")
    (data,) = tmp_path.glob("*.ptd")
    assert (tmp_path / "a.pte").stat().st_size < model.weight.nbytes < data.stat().st_size


def test_a_conversion_starts_with_no_unbound_symbol():
    from exportslim.lowering.executorch.edge import in_edge_dialect

    program = export(lambda x: x + 1, randn(3), dynamic=[{0: Dim("n")}])
    shape_env = next(iter(program.graph.nodes)).meta["val"].fake_mode.shape_env
    shape_env.create_unbacked_symint()
    assert shape_env.pending_fresh_unbacked_symbols
    assert in_edge_dialect(program, exir.EdgeCompileConfig()).dialect == "EDGE"
    assert not shape_env.pending_fresh_unbacked_symbols


def test_the_conversion_keeps_whole_what_a_partitioner_asks_for():
    from exportslim.lowering.executorch.private import decomposed_edge_program

    def linears(partitioners):
        program = export(nn.Linear(4, 4), randn(2, 4))
        return count(decomposed_edge_program(program, exir.EdgeCompileConfig(), partitioners), "linear")

    assert (linears([]), linears([stock_partitioner()])) == (0, 1)


def test_a_tensor_that_a_pass_attached_becomes_an_input():
    from exportslim.lowering.executorch.private import with_tensors_lifted

    program = exir.to_edge(export(lambda x: x * x, randn(3))).exported_program()
    (product,) = [node for node in program.graph.nodes if node.op == "call_function"]
    program.graph_module.register_buffer("twos", torch.full((3,), 2.0))
    with program.graph.inserting_before(product):
        product.update_arg(1, program.graph.get_attr("twos"))
    assert not with_tensors_lifted(program).graph.find_nodes(op="get_attr")
