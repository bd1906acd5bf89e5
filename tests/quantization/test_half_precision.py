"""Programs in 16 bits, and the scheme that stores weights so."""

import math
import warnings

import pytest
import torch
from torch import nn

import exportslim
from exportslim.quantization import calibration, rewriting
from exportslim.quantization.half_weights import widening_by_blocks
from exportslim.verification.execution import Execution
from tests.kit import randn

pytest.importorskip("executorch")


class Decoder(nn.Module):
    """It has a tied table, both forms of a product, and a cache."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.layer = nn.Embedding(128, 64), nn.Linear(64, 64)
        self.matrix = nn.Parameter(randn(64, 64) / 8)
        self.register_buffer("cache", torch.zeros(4, 64))

    def forward(self, ids):
        self.cache.copy_(self.cache / 2 + self.layer(self.table(ids)).relu())
        return self.cache @ self.matrix @ self.table.weight.t()


CALLS = [(ids,) for ids in torch.randint(128, (8, 4), generator=torch.Generator().manual_seed(0))]


def decoder(dtype):
    return torch.export.export(Decoder().to(dtype).requires_grad_(False), CALLS[0])


def precisions(quantized):
    return [layer.precision for layer in quantized.report.quantization.layers]


def matrices(program):
    return [x for x in (*program.state_dict.values(), *program.constants.values()) if x.numel() >= 64 * 64]


@pytest.mark.parametrize(
    ("dtype", "scheme", "limit"),
    [
        (torch.bfloat16, "int4", 0.25),
        (torch.bfloat16, "static_int8", 0.05),
        (torch.bfloat16, "weight_float16", 0.01),
        (torch.float16, "dynamic_int8", 0.03),
        (torch.float16, "weight_int8", 0.02),
    ],
)
def test_a_program_in_16_bits_is_quantized_and_keeps_its_interface(dtype, scheme, limit):
    program = decoder(dtype)
    quantized = exportslim.quantize(program, inputs=CALLS, scheme=scheme, max_error=limit)
    facts = quantized.report.quantization
    assert precisions(quantized) == [scheme] * 3 and not facts.remarks
    assert facts.float_bytes == sum(x.nbytes for x in matrices(program))
    assert {x.dtype for x in matrices(quantized.program)} <= {torch.int8, torch.float16}
    want, got = (
        Execution({"forward": x}).run("forward", CALLS[1]).outputs[0] for x in (program, quantized.program)
    )
    assert got.dtype == dtype and (got - want).float().norm() < 1.5 * limit * want.float().norm()


def test_the_backward_pass_keeps_no_widened_weight():
    class Widening(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight.float()) @ self.weight.float()

    model, x = Widening(64, 64).bfloat16().requires_grad_(False), randn(2, 64)
    program, saved = torch.export.export(model, (x,)), []
    for node in [node for node in program.graph.nodes if "assert" in str(node.target)]:
        program.graph.erase_node(node)
    tracked = x.clone().requires_grad_()

    def watch(node, args, kwargs, run):
        return tracked if node.name == "x" else widening_by_blocks(node, args, kwargs, run)

    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        (got,) = Execution({"forward": program}).run("forward", [x], watch).outputs
    assert not saved
    torch.testing.assert_close(got, want := model(tracked))
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), tracked) for y in (got, want)))


def test_statistics_and_codes_on_disk_give_the_same_program(monkeypatch):
    def codes():
        quantized = exportslim.quantize(decoder(torch.float32), inputs=CALLS, scheme="int4", measure=False)
        return matrices(quantized.program)

    in_memory = codes()
    for module in (calibration, rewriting):
        monkeypatch.setattr(module, "LARGE", 0)
    on_disk = codes()
    assert not any(x.untyped_storage().resizable() for x in on_disk)
    assert len(on_disk) == 3 and all(map(torch.equal, in_memory, on_disk))


def test_weight_float16_halves_the_file_and_needs_no_inputs():
    model = nn.Sequential(nn.Embedding(512, 128), nn.Linear(128, 512, bias=False)).eval()
    program = torch.export.export(model, (torch.arange(4),))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="exportslim")
        quantized = exportslim.quantize(program, scheme="weight_float16")
    facts, lowered = quantized.report.quantization, exportslim.lower(quantized.program)
    assert 0 < facts.error < 1e-3 and not facts.remarks
    assert len(lowered.pte) < 0.52 * sum(x.nbytes for x in model.parameters())
    assert facts.seconds > 0 and facts.estimated_seconds > 0
    assert facts.measured_on and "x86" in facts.estimated_for and "Measured time" in str(quantized.report)
    program.example_inputs = None
    assert exportslim.quantize(program, scheme="weight_float16").report.quantization.error is None


def test_auto_stores_in_float16_what_cannot_bear_int8():
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(32, 64)).eval()
    calls = [(x,) for x in randn(8, 2, 8, 4, 4)]
    quantized = exportslim.quantize(torch.export.export(model, calls[0]), inputs=calls, max_error=1e-3)
    assert precisions(quantized) == ["weight_float16"] * 2


def out_of_range():
    layer = nn.Linear(8, 8)
    nn.init.constant_(layer.weight, 1e5)
    return layer


@pytest.mark.parametrize(
    ("model", "dtype", "scheme", "why"),
    [
        (nn.ReLU(), torch.float32, "int4", "no linear layer"),
        (nn.Linear(8, 8), torch.float64, "int4", "computes in torch.float64"),
        (nn.Conv1d(8, 8, 1, groups=8), torch.float32, "weight_int8", "no kernel"),
        (out_of_range(), torch.float32, "weight_float16", "outside float16's range"),
    ],
)
def test_a_scheme_that_changes_no_layer_says_why(model, dtype, scheme, why):
    calls = [(x,) for x in randn(4, 1, 8, 8).to(dtype)]
    program = torch.export.export(model.to(dtype), calls[0])
    with pytest.raises(exportslim.QuantizationError, match=f"would change no layer.*{why}"):
        exportslim.quantize(program, inputs=calls, scheme=scheme, max_error=math.inf)
