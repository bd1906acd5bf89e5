"""Several methods, quantized together."""

import pytest
import torch
from torch import nn

import exportslim
from exportslim.runtime import LoadedMethod
from tests.kit import Model, calls, export, randn
from tests.quantization.helpers import error_on, precisions


def test_methods_read_one_copy_of_each_weight():
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256)).eval()
    rows = {"prefill": 16, "decode": 1}
    methods = {name: export(model, randn(count, 256)) for name, count in rows.items()}
    inputs = {name: [(randn(count, 256),) for _ in range(8)] for name, count in rows.items()}
    quantized = exportslim.quantize(methods, inputs=inputs, scheme="dynamic_int8")
    facts = quantized.report.quantization
    assert (len(facts.layers), facts.held_out_calls, facts.is_measured_on_runtime) == (2, 4, True)
    pte = exportslim.lower(quantized.program).buffer
    assert len(pte) < 1.1 * 2 * 256 * 512
    for name in methods:
        method = LoadedMethod(pte, name)
        assert 0 < error_on(inputs[name], lambda x, method=method: method(x)[0], model) < 0.02


def encode(m, x):
    m.memory.copy_(m.encoder(x))
    return x.new_zeros((), dtype=torch.int64)


def decode(m, query):
    return m.decoder(query @ m.memory)


@pytest.fixture
def encoder_and_decoder():
    parts = {"encoder": nn.Linear(64, 64), "decoder": nn.Linear(64, 64), "memory": torch.zeros(32, 64)}
    return {
        "encode": torch.export.export(Model(encode, **parts), (randn(32, 64),)),
        "decode": torch.export.export(Model(decode, **parts), (randn(4, 32),)),
    }


@pytest.mark.parametrize("target", ["xnnpack", "cadence"])
def test_a_method_is_calibrated_on_the_state_that_another_wrote(encoder_and_decoder, target):
    if target == "cadence":
        pytest.importorskip("executorch.backends.cadence.aot")
    steps = [("encode", (32, 64)), ("decode", (4, 32)), ("decode", (4, 32))] * 6
    inputs = [(name, (randn(*shape),)) for name, shape in steps]
    options = {"inputs": inputs, "scheme": "static_int8", "max_error": 0.1}
    quantized = exportslim.quantize(encoder_and_decoder, target, **options)
    assert precisions(quantized) == {"encoder": "static_int8", "decoder": "static_int8"}
    assert quantized.report.quantization.is_measured_on_runtime == (target == "xnnpack")
    (linear,) = calls(quantized.program["decode"], "linear")
    assert linear.args[0].args[1] * 255 > 10  # an empty memory would give no range
    assert not any(each.state_dict["memory"].any() for each in quantized.program.values())


def test_a_cache_that_two_wrappers_of_a_model_name_differently_is_one_state():
    core = Model(None, encoder=nn.Linear(64, 64), decoder=nn.Linear(64, 64), memory=torch.zeros(32, 64))
    methods = {
        "encode": torch.export.export(Model(lambda m, x: encode(m.a, x), a=core), (randn(32, 64),)),
        "decode": torch.export.export(Model(lambda m, x: decode(m.b, x), b=core), (randn(4, 32),)),
    }
    inputs = [("encode", randn(32, 64)), ("decode", randn(4, 32))] * 4
    quantized = exportslim.quantize(methods, inputs=inputs, scheme="dynamic_int8")
    first = LoadedMethod(exportslim.lower(quantized.program).buffer, "encode")
    second = first.beside("decode")
    first(x := randn(32, 64))
    encode(core, x)
    assert error_on([(randn(4, 32),)], lambda x: second(x)[0], lambda x: decode(core, x)) < 0.02


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ([(randn(32, 64),)], "Call 0 names none of the methods"),
        ({"encode": (randn(32, 64),), "generate": (randn(4, 32),)}, "Call 1 names none"),
        ({"encode": (randn(32, 64),)}, "no call of 'decode'"),
        ([("decode", (randn(32, 64),))], "Call 0, of decode: .* has the shape"),
    ],
)
def test_a_call_that_fits_no_method_is_named(encoder_and_decoder, inputs, words):
    with pytest.raises(exportslim.InputError, match=words):
        exportslim.quantize(encoder_and_decoder, inputs=inputs)
