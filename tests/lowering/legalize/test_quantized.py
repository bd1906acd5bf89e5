"""Quantized tables and torchao's operators, with no delegate to take them."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import exportslim
from exportslim.lowering.legalize.conversions import with_conversions_decomposed
from exportslim.lowering.legalize.lookups import with_quantized_lookups
from exportslim.lowering.prepare.subclasses import with_subclasses_unwrapped
from tests.kit import Model, calls, count, export, needs_executorch, randn, shapes
from tests.quantizing import codes

pytestmark = needs_executorch
torchao = pytest.importorskip("torchao.quantization")
decomposed = torch.ops.quantized_decomposed

ROWS, WIDTH = 1024, 64


def run(program, *inputs):
    from exportslim.runtime import LoadedMethod

    lowered = exportslim.lower(program, "portable")
    return LoadedMethod(lowered.buffer)(*inputs), len(lowered.buffer)


def tables(m, tokens):
    int8, int4 = (-128, 127, torch.int8), (-8, 7, torch.int8, 32, torch.float32)
    dequantized = [
        decomposed.dequantize_per_channel(m.bytes, m.by_row, None, 0, *int8),
        decomposed.dequantize_per_channel(m.bytes, m.by_row, m.row_zeros, 0, *int8),
        decomposed.dequantize_per_tensor(m.bytes, 0.1, 3, *int8),
        decomposed.dequantize_per_channel_group(m.nibbles, m.by_group, None, *int4),
        decomposed.dequantize_per_channel_group(m.nibbles, m.by_group * 1.001, m.group_zeros, *int4),
    ]
    return [nn.functional.embedding(tokens, table, padding_idx=0) for table in dequantized]


def test_only_the_rows_that_are_looked_up_become_floats():
    model = Model(
        tables,
        bytes=codes(ROWS, WIDTH),
        nibbles=codes(ROWS, WIDTH) >> 4,
        by_row=torch.rand(ROWS),
        row_zeros=codes(ROWS).long(),
        by_group=torch.rand(ROWS, 2).bfloat16().float(),
        group_zeros=codes(ROWS, 2) >> 4,
    )
    program = export(model, torch.randint(ROWS, (2, 5)), dynamic=[{1: Dim("tokens", max=9)}])
    rewritten = with_quantized_lookups(exportslim.optimize(program).program)
    assert not any("dequantize" in str(node.target) for node in calls(rewritten))
    assert (2, 5, WIDTH // 2) in shapes(rewritten, "embedding")
    tokens = torch.tensor([[0, ROWS - 1, 7], [7, 3, 0]])
    got, size = run(rewritten, tokens)
    torch.testing.assert_close(list(got), model(tokens))
    assert size < 2.5 * ROWS * WIDTH


def test_a_table_quantized_by_column_stays():
    def by_column(m, tokens):
        table = decomposed.dequantize_per_channel(m.bytes, m.scales, None, 1, -128, 127, torch.int8)
        return nn.functional.embedding(tokens, table)

    program = export(Model(by_column, bytes=codes(8, 8), scales=torch.rand(8)), torch.tensor([1, 2]))
    assert count(with_quantized_lookups(program), "quantized_decomposed::dequantize_per_channel") == 1


def test_a_model_from_torchao_runs_on_portable_kernels():
    model = Model(lambda m, t: m.out(m.table(t)), table=nn.Embedding(ROWS, WIDTH, 0), out=nn.Linear(WIDTH, 8))
    groups = torchao.PerGroup(32)
    embeddings = torchao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=groups)
    torchao.quantize_(model, embeddings, lambda module, _: isinstance(module, nn.Embedding))
    torchao.quantize_(
        model,
        torchao.Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4, weight_granularity=groups),
    )
    program = export(model, torch.randint(ROWS, (1, 5)), dynamic=[{1: Dim("tokens", max=9)}])
    tokens = torch.randint(ROWS, (1, 7))
    program = with_quantized_lookups(with_subclasses_unwrapped(program))
    (got,), size = run(with_conversions_decomposed(program), tokens)
    torch.testing.assert_close(got, model(tokens), atol=1e-4, rtol=1e-4)
    assert size < ROWS * WIDTH


@pytest.mark.parametrize("mapping", list(torchao.MappingType))
@pytest.mark.parametrize("block", [(1, 8), (1, 4), (6, 8), (2, 1)])
@torch.no_grad()
def test_decomposed_conversions_give_the_same_bits(mapping, block):
    def round_trip(x):
        scale, zero = torchao.choose_qparams_affine(x, mapping, block, torch.int8, keepdim=block == (1, 4))
        rounded = torchao.quantize_affine(x, block, scale, zero, torch.int8)
        return scale, zero, rounded, torchao.dequantize_affine(rounded, block, scale, zero, torch.int8)

    program = with_conversions_decomposed(export(round_trip, x := randn(6, 8)))
    assert all(node.target.namespace == "aten" for node in calls(program))
    torch.testing.assert_close(program.module()(x), round_trip(x), atol=0, rtol=0)


def test_groups_are_decomposed_both_ways():
    def round_trip(x, scales, zeros):
        rounded = decomposed.quantize_per_channel_group(x, scales, zeros, -8, 7, torch.int8, 4)
        return decomposed.dequantize_per_channel_group(
            rounded, scales, zeros, -8, 7, torch.int8, 4, torch.float32
        )

    inputs = randn(3, 8), torch.rand(3, 2) / 2, codes(3, 2) >> 6
    program = with_conversions_decomposed(export(round_trip, *inputs))
    assert all(node.target.namespace == "aten" for node in calls(program))
    torch.testing.assert_close(program.module()(*inputs), round_trip(*inputs), atol=0, rtol=0)
