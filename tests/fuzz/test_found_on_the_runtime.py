"""Faults that random programs found after lowering."""

import importlib.metadata

import pytest
import torch
from torch.export import Dim

import exportslim
from exportslim.runtime import LoadedMethod
from tests.kit import Model, export, needs_executorch, randn
from tests.lowering.running import lower_and_check


@needs_executorch
@pytest.mark.parametrize(
    "body",
    [lambda x, y: x.flatten(1, 2) @ y, lambda x, y: x.contiguous().relu() @ y],
    ids=["implied", "asked"],
)
def test_an_input_that_lies_transposed_keeps_the_copy_that_puts_it_in_order(body):
    if importlib.metadata.version("executorch").startswith(("1.4", "1.5")):
        pytest.skip("their Python bindings refuse such an input")
    inputs = randn(3, 5, 2, 5).mT, randn(2, 4)
    (result,) = LoadedMethod(exportslim.lower(export(body, *inputs)).buffer)(*inputs)
    torch.testing.assert_close(result, body(*inputs))


@needs_executorch
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("target", ["portable", "xnnpack"])
def test_conversions_of_16_bit_floats_run_where_their_kernels_would_abort(dtype, target):
    ops, int8 = torch.ops.quantized_decomposed, (-128, 127, torch.int8)

    def body(x):
        by_tensor = ops.choose_qparams.tensor(x, -128, 127, 1e-5, torch.int8)
        by_token = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
        codes = (
            ops.quantize_per_tensor.tensor(x, *by_tensor, *int8),
            ops.quantize_per_token(x, *by_token, *int8),
        )
        return (
            ops.dequantize_per_tensor.tensor(codes[0], *by_tensor, *int8, out_dtype=dtype),
            ops.dequantize_per_token(codes[1], *by_token, *int8, dtype),
        )

    lowered = exportslim.lower(export(body, x := randn(2, 8).to(dtype)), target)
    assert not lowered.report.lowering.missing_kernels
    torch.testing.assert_close(LoadedMethod(lowered.buffer)(x), [x, x], atol=0.03, rtol=0)


@needs_executorch
def test_arithmetic_on_the_result_of_rewritten_arithmetic_is_rewritten_too():
    def body(x):
        n = x.shape[0]
        return x * abs(3 % (1 - n)) ** 0.5 + (-n % 7) % (3 % (-3 - n))

    method = LoadedMethod(
        exportslim.lower(export(body, randn(6), dynamic=[{0: Dim("n", min=3, max=9)}])).buffer
    )
    for x in map(randn, range(3, 10)):
        torch.testing.assert_close(method(x)[0], body(x))


@needs_executorch
def test_a_written_input_is_returned_and_not_a_cache_that_is_updated_in_place():
    def body(m, x, at):
        x[-1].mul_(2)
        return m.cache.index_copy_(0, at, x[None]).sum(0)

    inputs = torch.ones(4), torch.tensor([1])
    lowered = exportslim.lower(export(Model(body, cache=torch.zeros(8, 4)), *inputs))
    assert "aten::index_put_" in lowered.report.lowering.kernels
    assert [x.tolist() for x in LoadedMethod(lowered.buffer)(*inputs)] == [[1, 1, 1, 2]] * 2


def nested_choice(x):
    n = x.shape[0]
    return x + torch.sym_ite(torch.sym_ite(n == 4, n - 7, 5 - n) == -2, n, -n)


def branches_of_two_sizes(x):
    return torch.cond(x.sum() > 0, lambda x: x[1:].sin(), lambda x: torch.cat([x, x]), (x,)).cos()


@needs_executorch
@pytest.mark.parametrize("body", [nested_choice, branches_of_two_sizes])
def test_a_size_is_bounded_where_torch_finds_no_bound(body):
    calls = [(sign * torch.rand(n),) for n, sign in [(6, 1), (9, -1), (7, 1), (4, -1)]]
    lower_and_check(Model(lambda _, x: body(x)), calls, dynamic=[{0: Dim("n", min=4, max=9)}])


@needs_executorch
@pytest.mark.parametrize("read", [lambda x, y: x @ x, lambda x, y: (y @ x, x), lambda x, y: (y @ x, x.sin())])
def test_a_permuted_factor_of_a_product_may_have_another_reader(read):
    model = Model(lambda _, x, y: read(x.permute(0, 3, 1, 2), y))
    assert lower_and_check(model, [(randn(2, 3, 3, 5), randn(2, 5, 3, 3))]).report.lowering.partitions == 1


@needs_executorch
def test_a_returned_view_of_a_written_tensor_fixes_no_size():
    def body(m, x):
        y = x.sin()
        column = y.narrow(-1, 3, 1)[..., -1::3].reshape(1, -1, 3, 1, 1).unsqueeze(2)
        column.clamp_(-0.5, 0.5)
        return y.flatten().view(1, y.shape[3], 1, 6), column

    calls = [(randn(1, 6, 1, n),) for n in (6, 7, 4)]
    lower_and_check(Model(body), calls, dynamic=[{3: Dim("width", min=4, max=7)}])


@needs_executorch
def test_verify_takes_the_norm_of_equal_numbers_for_rounding():
    program = export(lambda x: torch.nn.functional.instance_norm(x, eps=0.1), torch.full([1, 2, 3, 8], 1.25))
    calls = [(torch.full([1, 2, 3, 8], value),) for value in (1.25, -1.75, 0.3)]
    exportslim.verify(program, exportslim.lower(program, "portable"), calls)


@needs_executorch
def test_verify_allows_for_a_range_that_is_measured_by_row():
    def body(m, x):
        ops = torch.ops.quantized_decomposed
        levels = (*ops.choose_qparams.tensor(x, -128, 127, 1e-9, torch.int8), -128, 127, torch.int8)
        rounded = ops.dequantize_per_tensor.tensor(ops.quantize_per_tensor.tensor(x, *levels), *levels)
        weight = ops.dequantize_per_channel(m.codes, m.scales, None, 0, -127, 127, torch.int8)
        return torch.nn.functional.linear(rounded, weight).long()

    model = Model(body, codes=torch.eye(4, dtype=torch.int8), scales=torch.ones(4))
    # The row's own range holds 2.0 exactly, and the whole tensor's has its nearest level just below.
    program = export(model, x := torch.tensor([[2.0, 0, 0, 0]] * 80 + [[0, 0, 0, 2.545]]))
    lowered = exportslim.lower(program)
    assert LoadedMethod(lowered.buffer)(x)[0][0, 0] != model(x)[0, 0]
    exportslim.verify(program, lowered, [(x,)])
