"""Each form gives what the call gave, in calls that ExecuTorch's partitioner takes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from exportslim.backends.vulkan.partitioner import takes
from exportslim.graph.nodes import operator_of
from tests.kit import Model, checked, optimized, randn

pytest.importorskip("executorch.backends.vulkan.partitioner.vulkan_partitioner")
if not hasattr(pytest.importorskip("executorch.backends.vulkan.op_registry"), "register_any_dim"):
    pytest.skip("this release's backend lacks operators that the forms use", allow_module_level=True)

aten = torch.ops.aten


def refused(program):
    return [node for node in program.graph.nodes if operator_of(node) and not takes(node)]


def assert_all_is_taken(model, *inputs, at_least, **options):
    rewrite = optimized(model, *inputs, dialect="edge", target="vulkan", by="forms", **options)
    assert len(refused(rewrite.before)) >= at_least
    assert refused(rewrite.after) == []
    assert not rewrite.reasons("fixpoint")


def test_reductions():
    def model(x):
        extremes = x.amax(0), x.max(1).values, x.min(), x.argmax(1), (x > 1).any(0)
        return x.mean((2, 3)), x.sum((0, 1, 3), keepdim=True), x.var((1, 2)), *extremes

    assert_all_is_taken(model, randn(2, 3, 4, 5), at_least=8)


def test_arithmetic():
    def model(x, y):
        positive = aten.add.Scalar(x.abs(), 0.5)
        return (
            torch.maximum(x, y),
            x.clamp(y, y + 1),
            x != y,
            positive.log(),
            positive.reciprocal(),
        )

    assert_all_is_taken(model, randn(3, 4), randn(4), at_least=6)


def test_tensors_of_five_axes():
    def model(x, y):
        return x.sigmoid(), x.softmax(1), x.softmax(-1), torch.cat([x, x + y], 2), torch.where(x > 0, x, y)

    assert_all_is_taken(model, randn(2, 3, 2, 3, 4), randn(3, 4), at_least=5)


def test_layers():
    def body(m, x):
        rows = x.flatten(2)
        return m.conv(x), m.up(rows), m.batch(rows), m.layer(x), F.adaptive_avg_pool2d(x, 2)

    layers = {"conv": nn.Conv2d(3, 2, 3), "up": nn.ConvTranspose1d(3, 2, 3, 2), "layer": nn.LayerNorm([4, 4])}
    model = Model(body, batch=nn.BatchNorm1d(3), **layers)
    for tensor in (model.batch.running_mean, model.batch.bias, model.layer.weight):
        tensor.normal_()
    assert_all_is_taken(model, randn(2, 3, 4, 4), at_least=5)


def test_indexing_and_scattering():
    def model(x, i, j):
        scattered = x.slice_scatter(x[:, :2].sin(), 1, 1, 3), x.select_scatter(x[0].cos(), 0, -1)
        updated = aten.index_put(x, [None, i], x[:, :2] * 2), aten.index_put(x, [i[:1]], x[1])
        return x[i, :, j], (x > 0)[:, j], torch.cat([x > 0, x < 1]), *scattered, *updated

    inputs = randn(3, 4, 5), torch.tensor([-1, 1]), torch.tensor([[0], [-2]])
    assert_all_is_taken(model, *inputs, at_least=6)


def test_forms_hold_for_every_size():
    length = {1: torch.export.Dim("length", min=2, max=64)}
    assert_all_is_taken(lambda x: (x.mean(1), x.sum((0, 2))), randn(2, 6, 4), dynamic=[length], at_least=2)


def test_a_call_stays_whole_unless_every_piece_is_taken():
    rewrite = checked(
        lambda x: x.sum(0), torch.ones(3, 4, dtype=torch.int64), dialect="edge", target="vulkan"
    )
    assert [len(rewrite.calls()), rewrite.count("sum")] == [1, 1]
    assert "no other form" in rewrite.reasons("forms")


def test_the_last_of_two_writes_to_a_row_counts():
    inputs = randn(4, 3), torch.tensor([1, 3, 3]), randn(3, 3)
    assert_all_is_taken(lambda x, at, rows: x.index_put([at], rows), *inputs, at_least=1)


def test_calls_that_no_form_gives_exactly_stay():
    model = lambda x: (x.log2().floor(), aten.any.dims(x > 4, []))
    rewrite = checked(model, 2.0 ** torch.arange(16).view(2, 8), dialect="edge", target="vulkan")
    assert rewrite.count("log2") == 1
