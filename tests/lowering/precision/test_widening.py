"""A bfloat16 program runs in the delegate, from 16-bit weights, and is as close to exact as eager is."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exportslim
from exportslim.runtime import LoadedMethod
from tests.kit import Model, export, needs_executorch, randn
from tests.lowering.running import assert_runs_like, undelegated

pytestmark = needs_executorch

CASTS = {"_to_copy", "_to_dim_order_copy"}


def brain(*shape):
    return randn(*shape, dtype=torch.bfloat16)


def checked(model, calls):
    """Lower a model in bfloat16, and hold each result to be as close to the exact one as eager's."""
    model = model.eval().requires_grad_(False).bfloat16()
    lowered = exportslim.lower(export(model, *calls[0]))
    method, exact = LoadedMethod(lowered.buffer), copy.deepcopy(model).double()
    for call in calls:
        want = exact(*(x.double() if x.is_floating_point() else x for x in call))
        (got,), eager = method(*call), model(*call)
        assert got.dtype == torch.bfloat16
        assert (got - want).norm() <= (eager - want).norm()
    return lowered


def weights_of(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def test_an_encoder_is_one_call_of_the_delegate():
    model = nn.TransformerEncoderLayer(128, 4, 256, activation="gelu", batch_first=True)
    lowered = checked(model, [(brain(1, 16, 128),)])
    assert undelegated(lowered) <= CASTS and lowered.report.lowering.partitions == 1
    assert len(lowered.buffer) < 1.15 * weights_of(model)


def test_a_convolution_takes_in_its_batch_norm_and_stays_in_16_bits():
    model = nn.Sequential(
        nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3, groups=64)
    )
    model[1].running_var.uniform_(0.5, 2)
    lowered = checked(model, [(brain(1, 64, 6, 6),)])
    assert undelegated(lowered) <= CASTS
    from exportslim.backends.xnnpack.serialization import lacking_kinds

    assert lacking_kinds() or len(lowered.buffer) < 1.15 * weights_of(model)


def test_a_tied_table_is_stored_once_and_a_cache_is_updated_in_place():
    def step(m, tokens, positions):
        m.cache[positions] = x = m.table(tokens)
        return F.linear((x @ m.cache.T).softmax(-1) @ m.cache, m.table.weight)

    model = Model(step, table=nn.Embedding(2000, 64), cache=torch.zeros(8, 64))
    lowered = checked(model, [(torch.tensor([5 * n]), torch.tensor([n])) for n in range(3)])
    assert len(lowered.buffer) < 1.15 * weights_of(model)
    assert "aten::index_put_" in lowered.report.lowering.kernels


@pytest.mark.parametrize("scale", [1e-7, 1e6])
def test_weights_outside_the_range_of_float16_keep_their_values(scale):
    model = nn.Linear(64, 64, bias=False).requires_grad_(False)
    model.weight[3] = randn(64) * scale
    x = brain(4, 64)
    (got,) = LoadedMethod(checked(model, [(x,)]).buffer)(x)
    torch.testing.assert_close(got[:, 3], model(x)[:, 3], rtol=0.02, atol=0)


@pytest.mark.parametrize(
    "body",
    [
        lambda x, y: x == 0.1,
        lambda x, y: x.half() > 0.1001,
        lambda x, y: (y * 3).bfloat16().float(),
        lambda x, y: (x / 0).nan_to_num(),
        lambda x, y: torch.cond(y.sum() > 0, lambda x: x * 2, lambda x: x * 4, (x * 2,)),
    ],
)
def test_rounding_stays_where_the_dtype_shows(body):
    inputs = torch.tensor([0.1, 1.0, -3.0]).bfloat16(), randn(3)
    assert_runs_like(body, exportslim.lower(export(body, *inputs)).buffer, [inputs], tolerance=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_float32_program_keeps_the_weights_that_it_casts_in_16_bits(dtype):
    def body(m, tokens):
        return F.linear(F.embedding(tokens, m.table.float()) @ m.inner.float(), m.table.float())

    model = Model(body, table=randn(1000, 64, dtype=dtype) / 8, inner=randn(64, 64, dtype=dtype) / 8)
    lowered = exportslim.lower(export(model, tokens := torch.arange(4)))
    assert_runs_like(model, lowered.buffer, [(tokens,)], tolerance=1e-5)
    assert len(lowered.buffer) < 1.1 * (model.table.nbytes + model.inner.nbytes)
