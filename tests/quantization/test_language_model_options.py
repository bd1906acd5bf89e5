"""The divergence as the error, spared layers, and quantizing without a measurement."""

import math

import pytest
import torch
import torch.nn.functional as F

import exportslim
from exportslim.quantization.divergence import fisher_probe, kl_divergence
from exportslim.report.quantization import layers
from tests.kit import export, needs_executorch, randn

pytestmark = needs_executorch


class Branches(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.quiet, self.loud, self.silent = (torch.nn.Linear(64, 64, bias=False) for _ in range(3))

    def forward(self, x):
        return self.quiet(x.sin()) + 10 * self.loud(x.cos()) + self.silent(x.tanh()) / 10


CALLS = [(row,) for row in randn(8, 16, 64)]


def test_the_divergence_is_torchs_and_skips_masked_logits():
    want, got = randn(2, 5, 9)
    expected = F.kl_div(got.log_softmax(-1), want.log_softmax(-1), log_target=True, reduction="batchmean")
    masked = [F.pad(each, (0, 1), value=-math.inf) for each in (want, got)]
    assert kl_divergence(*masked) == pytest.approx(float(expected))


def test_the_probe_estimates_the_divergence_of_a_small_change():
    logits, change = randn(2, 4, 9).double()
    signs = torch.randint(2, (4000, 4, 9)) * 2.0 - 1
    squares = [float((fisher_probe(logits, each, calls=1) * change / 100).sum()) ** 2 for each in signs]
    assert sum(squares) / len(squares) == pytest.approx(kl_divergence(logits, logits + change / 100), rel=0.1)


def test_the_layer_that_matters_most_is_spared():
    program, options = export(Branches(), *CALLS[0]), {"metric": "kl_divergence", "max_error": math.inf}
    plain, mixed = (
        exportslim.quantize(program, inputs=CALLS, scheme="int4", spare=spare, **options).report.quantization
        for spare in (0, 0.35)
    )
    assert [layer.name for layer in mixed.layers if layer.precision != "int4"] == ["loud"]
    reasons = {layer.name: layer.reason for layer in mixed.layers}
    assert "matter most" in reasons["loud"] and "the scheme asks for it" in reasons["quiet"]
    assert mixed.bytes <= 1.35 * plain.bytes and mixed.error < plain.error / 10


def test_without_inputs_or_a_measurement_the_example_leaves_no_trace():
    model = Branches()
    first, second = (
        exportslim.quantize(export(model, x), scheme="dynamic_int8", measure=False)
        for x in (CALLS[0][0], CALLS[1][0] + 50)
    )
    got = first.program.module()(*CALLS[2])
    assert torch.equal(got, second.program.module()(*CALLS[2]))
    assert 0 < (got - model(*CALLS[2])).norm() / got.norm() < 0.02
    assert first.report.quantization.error is None and "not measured" in first.report.to_html()
    assert {row[3] for row in layers(first.report.quantization).rows} == {"unknown"}


@pytest.mark.parametrize(
    "options", [{"spare": 0.1}, {"measure": False}, {"scheme": "static_int8", "measure": False}]
)
def test_options_that_need_what_is_not_given_are_refused(options):
    with pytest.raises(exportslim.InputError, match=r"Name a scheme|Pass real calls"):
        exportslim.quantize(export(Branches(), *CALLS[0]), **options)
