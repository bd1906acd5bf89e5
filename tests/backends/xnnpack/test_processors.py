"""What depends on the processor or on the loader: empty batches, the weights cache, and the Arm target."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import exportslim
from exportslim.runtime import LoadedMethod
from tests import phone
from tests.backends.xnnpack.declarations import holding, layer, qdq
from tests.backends.xnnpack.test_delegate import kinds_of_nodes
from tests.kit import Model, export, randn
from tests.lowering.running import stock_partitioner

exir = pytest.importorskip("executorch.exir")

WINDOWS = {
    "convolution": lambda: nn.Conv2d(3, 8, 3),
    "pooling": lambda: nn.AvgPool2d((3, 2)),
    "int8": lambda: layer(F.conv2d, (6, 3, 3, 3), qdq, qdq),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_an_empty_batch_is_refused_and_any_other_is_right(name):
    model, x = WINDOWS[name](), randn(2, 3, 8, 8)
    dims = {0: Dim("batch", min=0, max=4), 2: Dim("height", min=6, max=12)}
    method = LoadedMethod(exportslim.lower(export(model, x, dynamic=[dims])).buffer)
    x[0, :, 0, 0] = 0 if name == "int8" else torch.nan  # The check reads this element.
    with torch.no_grad():
        torch.testing.assert_close(method(x)[0][1], model(x)[1], atol=0.031, rtol=0)
    with pytest.raises(RuntimeError, match=r"0x1\b"):
        method(x[:0])


def used_twice():
    once = layer(lambda x, w, _: F.linear(x, w), (16, 16), lambda x: x)
    return Model(lambda m, x: qdq(m.once(qdq(qdq(m.once(qdq(x)), 0.02), 0.02)), 0.01), once=once)


def equal_codes_at_other_scales():
    first = layer(lambda x, w, _: F.linear(x, w), (16, 16), lambda x: x)
    second = copy.deepcopy(first)
    second.scales *= 2
    return Model(lambda m, x: m.first(x) + m.second(x), first=first, second=second)


def equal_bytes_in_other_shapes():
    w = randn(8, 16)
    return holding(lambda m, x: F.linear(F.linear(x, m.a), m.b), a=w, b=w.reshape(16, 8).clone())


@pytest.mark.parametrize("make", [used_twice, equal_codes_at_other_scales, equal_bytes_in_other_shapes])
def test_the_weights_cache_tells_two_uses_of_equal_bytes_apart(make, emulated):
    model, x = make(), randn(4, 16)
    # The second method has the same weights in other delegates, which the cache finds by name.
    split = Model(lambda m, x: m.model(m.model(x).cumsum(0) / 4), model=model)
    pte = exportslim.lower({"forward": export(model, x), "split": export(split, x)}).buffer
    with phone.load(pte, emulated[0], from_memory=True) as program:
        for name, eager in {"forward": model, "split": split}.items():
            torch.testing.assert_close(program.call(name, x).outputs[0], eager(x), atol=0.05, rtol=1e-4)


def test_equal_bytes_get_an_address_for_each_use():
    lowered = exportslim.lower(export(used_twice(), randn(4, 16)))
    (delegate,) = lowered.edge_programs["forward"].graph_module.children()
    codes = [data for data in delegate.named_data_store_output.buffers if len(data) >= 16 * 16]
    assert len(codes) == 2 and codes[0][:256] == codes[1][:256]


def test_float16_is_right_on_arm_through_executorchs_partitioner(cpus):
    def body(x):
        return x.softmax(-1), (x * 8000).sin(), F.pad(x.abs(), [1, 1], value=1.5)

    x = randn(2, 16000, dtype=torch.float16).clamp(-4, 4)
    lowered = exportslim.lower(export(body, x), partitioner=stock_partitioner())
    assert any(note.pass_name == "stock_faults" for note in lowered.report.changes)
    for got in phone.outputs_on(set(cpus) - {"haswell"}, lowered.buffer, [x]).values():
        torch.testing.assert_close(got[0].sum(-1), torch.ones(2).half(), atol=0.01, rtol=0)
        torch.testing.assert_close(got[1:], body(x)[1:], atol=0.01, rtol=0)


def network():
    stage = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*stage, nn.Conv2d(16, 16, 3), nn.SiLU(), nn.AvgPool2d(2)).eval()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_arm_target_folds_batch_norm_and_has_no_guards_for_x86(dtype):
    program = export(network().to(dtype), randn(1, 3, 8, 8, dtype=dtype))
    default, arm = (kinds_of_nodes(exportslim.lower(program, name)) for name in ("xnnpack", "xnnpack-arm64"))
    layers = ["Conv2d", "MaxPooling2d", "Conv2d", "Sigmoid", "Multiply", "DepthwiseConv2d"]
    assert [kind for kind in arm if kind not in ("StaticTranspose", "StaticReshape")] == layers
    assert len(default) > len(arm)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_arm_target_executes_no_more_instructions_than_stock(dtype, emulated):
    program = export(network().to(dtype), x := randn(1, 3, 32, 32, dtype=dtype))
    stock = exir.to_edge_transform_and_lower(program, partitioner=[stock_partitioner()]).to_executorch()

    def count(pte, cpu):
        with phone.load(pte, cpu) as loaded:
            loaded((x,))
            return loaded.call("forward", x).instructions

    ours = exportslim.lower(program, "xnnpack-arm64")
    for cpu in set(emulated) & {"cortex-a53", "cortex-a76", "cortex-x2"}:
        assert count(ours.buffer, cpu) <= count(stock.buffer, cpu), cpu
