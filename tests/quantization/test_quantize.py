import copy
import json
import math

import pytest
import torch
from torch import nn

import exportslim
from tests.kit import Model, calls, count, export, randn
from tests.quantization.helpers import SIMULATED, counts, error_on, on_runtime, precisions

PER_TOKEN, PER_TENSOR = (
    "quantized_decomposed::quantize_per_token",
    "quantized_decomposed::quantize_per_tensor",
)


def quantize(model, inputs, dynamic=None, dialect="aten", target=SIMULATED, **options):
    program = export(model, *inputs[0], dynamic=dynamic, dialect=dialect)
    return exportslim.quantize(program, target, inputs=inputs, **options)


def batches(*shape, count=12):
    return [(randn(*shape),) for _ in range(count)]


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64)).eval()


@pytest.fixture(scope="module")
def fragile():
    """The first layer reads small differences between large numbers."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 64))
    model[0].weight.data[:, 1::2] = -model[0].weight.data[:, ::2]
    return model.eval(), [(randn(32, 32).repeat_interleave(2, 1) * 300 + randn(32, 64),) for _ in range(16)]


def test_the_layer_that_cannot_bear_it_is_spared_and_the_report_says_why(fragile):
    model, inputs = fragile
    quantized = quantize(model, inputs[:12], max_error=0.03)
    assert precisions(quantized) == {"0": "float", "2": "dynamic_int8", "4": "dynamic_int8"}
    assert 0 < error_on(inputs[12:], quantized.program.module(), model) < 0.03
    facts = json.loads(quantized.report.to_json())["quantization"]
    assert (facts["calibration_calls"], facts["held_out_calls"]) == (9, 3)
    assert "would make an error of" in facts["layers"][0]["reason"] and facts["layers"][0]["error"] > 0.03
    assert "held out" in str(quantized.report)
    page = quantized.report.to_html()
    assert page.count("<circle") == 1 + len(facts["trials"]) and ">0.04</text>" in page
    assert page.count('style="height:') == 3


def test_a_named_scheme_over_the_limit_names_the_layer_at_fault(fragile):
    with pytest.raises(exportslim.QuantizationError, match=r"Most at fault: 0 \(100%\)"):
        quantize(*fragile, scheme="dynamic_int8")


def test_when_nothing_fits_the_float_program_comes_back_with_the_reason():
    model, inputs = mlp(), batches(8, 64)
    quantized = quantize(model, inputs, max_error=1e-5)
    assert error_on(inputs, quantized.program.module(), model) == 0
    assert "above max_error=1e-05" in quantized.report.quantization.remarks[0]


@pytest.mark.parametrize("scheme", ["weight_int8", "dynamic_int8", "static_int8", "int4"])
def test_the_estimate_is_near_the_measured_error(scheme):
    quantized = quantize(mlp(), batches(64, 64), scheme=scheme, max_error=math.inf)
    (trial,) = quantized.report.quantization.trials
    assert counts(quantized) == {scheme: 2}
    assert trial.error == pytest.approx(trial.estimated_error, rel=0.3)


def test_size_is_bought_with_four_bits_only_when_it_is_preferred():
    sizes = {
        prefer: counts(quantize(mlp(), batches(256, 64, count=4), max_error=0.3, prefer=prefer))
        for prefer in ("speed", "size")
    }
    assert sizes == {"speed": {"dynamic_int8": 2}, "size": {"int4": 2}}


def test_a_metric_gets_the_outputs_as_the_model_returns_them_and_decides():
    model = Model(lambda m, x: {"label": m.net(x).argmax(1)}, net=mlp())
    inputs = batches(64, 64)
    disagreement = lambda want, got: (want["label"] != got["label"]).float().mean()
    quantized = quantize(model, inputs, metric=disagreement, max_error=0.06, prefer="size")
    module = quantized.program.module()
    assert "float" not in counts(quantized) and counts(quantized)["int4"] < 2
    assert 0 < sum(disagreement(model(*call), module(*call)) for call in inputs) / len(inputs) <= 0.06
    with pytest.raises(exportslim.InputError, match="no float output"):
        quantize(model, inputs)


def test_the_worst_output_counts_however_small_it_is(fragile):
    model, inputs = fragile
    both = Model(lambda m, x: (m.wide(x) * 1e6, m.first(x)), wide=nn.Linear(64, 64), first=model[0])
    assert precisions(quantize(both, inputs))["first"] == "float"


def with_outliers(m, x):
    normed = m.norm(x)
    return m.query(normed) + m.key(normed) + m.other(x * x + m.offsets)


def test_outliers_move_into_the_weights_and_fold_into_the_norm():
    layers = {name: nn.Linear(64, 64) for name in ("query", "key", "other")}
    model = Model(with_outliers, norm=nn.LayerNorm(64), offsets=torch.zeros(64), **layers)
    model.norm.weight[:2], model.offsets[:2] = 200, 300
    for layer in layers.values():
        layer.weight[:, :2] /= 200
    inputs = batches(32, 64)
    quantized = quantize(model, inputs, scheme="dynamic_int8", max_error=0.015)
    assert all("outliers moved" in layer.reason for layer in quantized.report.quantization.layers)
    sources = [node.args[0].target for node in calls(quantized.program, PER_TOKEN)]
    assert sources == [torch.ops.aten.layer_norm.default, torch.ops.aten.add.Tensor]


def residual(m, x):
    x = nn.functional.max_pool2d(m.norm(m.stem(x)).relu(), 2)
    x = (m.depthwise(m.inner(x)) + x).relu()
    return m.last(torch.cat([x, m.side(x)], 1))


def convolutional():
    model = Model(
        residual,
        stem=nn.Conv2d(3, 16, 3, padding=1, bias=False),
        norm=nn.BatchNorm2d(16),
        inner=nn.Conv2d(16, 16, 3, padding=2, dilation=2, groups=2),
        depthwise=nn.Conv2d(16, 16, 3, padding=1, groups=16),
        side=nn.Conv2d(16, 8, 1),
        last=nn.Conv2d(24, 8, 3, stride=2),
    )
    model.norm.running_mean.normal_(), model.norm.running_var.uniform_(0.5, 2), model.norm.bias.normal_()
    model.norm.weight[0] = 1e-12  # a dead channel, whose bias must still fit 32 bits
    model.norm.bias[0] = 1
    return model


@pytest.mark.parametrize("dialect", ["aten", "core"])
def test_a_convolutional_network_stays_in_integers(dialect):
    model, inputs = convolutional(), batches(2, 3, 16, 16)
    quantized = quantize(model, inputs, dialect=dialect, scheme="static_int8", max_error=0.04)
    assert counts(quantized) == {"static_int8": 5}
    assert not any("batch_norm" in str(node.target) for node in calls(quantized.program))
    for node in calls(quantized.program, "add", "cat"):
        assert all("dequantize" in str(operand.target) for operand in node.all_input_nodes)
    assert error_on(batches(2, 3, 16, 16), quantized.program.module(), model) < 0.04


def test_static_integers_run_in_one_delegate():
    model, inputs = convolutional(), batches(2, 3, 16, 16)
    quantized = quantize(model, inputs, target="xnnpack", scheme="static_int8", max_error=0.04)
    lowered = exportslim.lower(quantized.program)
    assert quantized.report.quantization.is_measured_on_runtime
    assert lowered.report.lowering.partitions == 1
    assert error_on(batches(2, 3, 16, 16), on_runtime(lowered), model) < 0.04


def test_convolutions_can_be_dynamic_and_grouped_ones_stay_in_float():
    model, inputs = convolutional(), batches(2, 3, 16, 16)
    quantized = quantize(model, inputs, target="xnnpack", scheme="dynamic_int8")
    assert {name for name, each in precisions(quantized).items() if each == "float"} == {"inner", "depthwise"}
    (trial,) = quantized.report.quantization.trials
    assert trial.estimated_error == pytest.approx(trial.error, rel=0.4)
    lowered = exportslim.lower(quantized.program)
    assert not lowered.report.lowering.undelegated
    assert 0 < error_on(batches(2, 3, 16, 16), on_runtime(lowered), model) < 0.02


@pytest.mark.parametrize(("scheme", "bytes_a_weight"), [("dynamic_int8", 1.2), ("int4", 0.7)])
def test_a_tied_table_is_one_copy_in_the_file(scheme, bytes_a_weight):
    table, head = nn.Embedding(2048, 128, padding_idx=0), nn.Linear(128, 2048, bias=False)
    head.weight = table.weight
    model = Model(lambda m, tokens: m.head(m.table(tokens).tanh()), table=table, head=head)
    inputs = [(torch.randint(2048, (1, 16)),) for _ in range(8)]
    quantized = quantize(model, inputs, scheme=scheme, max_error=0.2)
    assert precisions(quantized) == {"table, head": scheme}
    lowered = exportslim.lower(quantized.program)
    assert len(lowered.buffer) < 2048 * 128 * bytes_a_weight
    assert error_on(inputs, on_runtime(lowered), quantized.program.module()) < 0.01


def test_a_dynamic_convolution_after_a_permute_is_delegated():
    body = lambda m, x: m.conv(m.linear(x).permute(0, 3, 1, 2))
    model, inputs = Model(body, linear=nn.Linear(32, 32), conv=nn.Conv2d(32, 8, 2)), batches(1, 6, 6, 32)
    lowered = exportslim.lower(quantize(model, inputs, scheme="dynamic_int8").program)
    assert not lowered.report.lowering.undelegated
    assert error_on(inputs, on_runtime(lowered), model) < 0.02


@pytest.mark.parametrize("steps", [3, 40], ids=["unrolled", "loop"])
def test_the_products_of_a_recurrent_layer_are_quantized(steps):
    model = Model(lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(128, 128))
    inputs = batches(steps, 1, 128, count=4)
    quantized = quantize(model, inputs, target="xnnpack", scheme="dynamic_int8")
    assert [layer.precision for layer in quantized.report.quantization.layers] == ["dynamic_int8"] * 2
    lowered = exportslim.lower(quantized.program)
    assert len(lowered.buffer) < 1.3 * 8 * 128 * 128
    assert 0 < error_on(inputs, on_runtime(lowered), model) < 0.02


def test_the_result_saves_and_loads(tmp_path):
    inputs = batches(8, 64, count=4)
    quantized = quantize(mlp(), inputs, scheme="int4", max_error=1)
    torch.export.save(quantized.program, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2")
    assert count(loaded, PER_TOKEN) == 2
    assert error_on(inputs, loaded.module(), quantized.program.module()) == 0


def accumulate(m, x):
    m.total.add_(x.abs())
    return m.out(m.total)


def test_calls_run_in_order_so_that_state_grows_as_in_use():
    model, inputs = (
        Model(accumulate, total=torch.zeros(8, 64), out=nn.Linear(64, 64)),
        batches(8, 64, count=24),
    )
    program = export(model, *inputs[0])
    quantized = exportslim.quantize(
        program, SIMULATED, inputs=iter(inputs), scheme="static_int8", max_error=0.05
    )
    assert not program.state_dict["total"].any() and not quantized.program.state_dict["total"].any()
    assert calls(quantized.program, PER_TENSOR)[0].args[1] * 255 > 15
    assert error_on(inputs, quantized.program.module(), copy.deepcopy(model)) < 0.05


def delayed(m, x):
    earlier = m.memory.clone()
    m.memory.copy_(m.write(x))
    return earlier + 1e-3 * m.write(x)


def test_what_a_layer_writes_to_state_counts_for_later_calls():
    model = Model(delayed, memory=torch.zeros(32, 64), write=nn.Linear(64, 64))
    (trial,) = quantize(model, batches(32, 64, count=24), scheme="dynamic_int8").report.quantization.trials
    assert trial.estimated_error == pytest.approx(trial.error, rel=0.4)


def test_a_layer_in_a_branch_is_quantized_if_a_call_reaches_it():
    body = lambda m, x: torch.cond(x.sum() > 0, lambda x: m.taken(x), lambda x: m.never(x), (x,))
    model = Model(body, taken=nn.Linear(64, 64), never=nn.Linear(64, 64))
    quantized = quantize(model, [(x.abs(),) for (x,) in batches(32, 64)])
    taken, never = quantized.report.quantization.layers
    assert (taken.precision, never.reason) == ("dynamic_int8", "no call reached it with finite values")
    assert count(quantized.program, PER_TOKEN) == 1
    assert sum(x.dtype == torch.float32 and x.dim() == 2 for x in quantized.program.state_dict.values()) == 1


def test_an_operator_without_a_derivative_only_coarsens_the_estimate():
    model = Model(lambda m, x: torch.special.zeta(m.linear(x).abs() + 2, 1), linear=nn.Linear(64, 64))
    quantized = quantize(model, batches(32, 64))
    assert counts(quantized) == {"dynamic_int8": 1}
    assert "at its own result" in quantized.report.quantization.remarks[0]


def test_the_example_alone_is_little_evidence_and_progress_is_shown():
    program, shown = export(mlp(), randn(32, 64)), []
    with torch.inference_mode(), pytest.warns(UserWarning, match="little evidence"):
        quantized = exportslim.quantize(program, SIMULATED, progress=shown.append)
    assert quantized.report.quantization.held_out_error is None and "float" not in counts(quantized)
    assert "Calibrating (1 of 1)" in shown


def test_a_model_in_training_mode_is_named_as_the_cause():
    model = nn.Sequential(nn.Linear(64, 64), nn.Dropout())
    with pytest.warns(UserWarning, match=r"random numbers in dropout.*model\.eval\(\)"):
        assert counts(quantize(model, batches(32, 64, count=4))) == {"float": 1}


def test_calls_that_a_file_could_not_take_are_measured_in_pytorch():
    inputs = [(randn(rows, 64),) for rows in (32, 16, 48, 40)]
    quantized = quantize(mlp(), inputs, dynamic=[{0: torch.export.Dim.AUTO}], target="xnnpack")
    assert "float" not in counts(quantized)
    assert "could not take call 2" in quantized.report.quantization.remarks[0]


def test_a_weight_that_is_tagged_for_a_data_file_is_left_with_its_reason():
    program = export(mlp(), randn(32, 64))
    next(iter(program.graph.nodes)).meta["custom"] = {"delegate_constant_tag": "weights"}
    quantized = exportslim.quantize(program, SIMULATED, inputs=batches(32, 64, count=4))
    assert precisions(quantized) == {"0": "float", "2": "dynamic_int8"}
    assert "tag it after quantizing" in quantized.report.quantization.layers[-1].reason


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"scheme": "int3"}, "dynamic_int8"),
        ({"prefer": "both"}, "'speed' or 'size'"),
        ({"max_error": math.nan}, "0 or more"),
        ({"metric": "top1"}, "or a function"),
        ({"metric": lambda want, got: want}, "one number"),
        ({"target": "portable"}, "no quantized kernels"),
        ({"target": "tosa", "scheme": "int4"}, "static kernels only"),
    ],
)
def test_a_wrong_option_is_named(options, words):
    with pytest.raises(exportslim.InputError, match=words):
        quantize(mlp(), batches(2, 64, count=2), **options)
