"""Calibration attends only to the filled part of a cache, and learns what it would from all of it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exportslim
from exportslim.quantization import bounded
from tests.kit import export, needs_executorch, randn

pytestmark = needs_executorch

SLOTS = 256


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(32, 32) for _ in range(4))
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, SLOTS, 32))

    def forward(self, x, positions):
        keys = self.keys.index_copy_(1, positions, self.key(x))
        values = self.values.index_copy_(1, positions, self.value(x))
        visible = torch.arange(SLOTS) <= positions[:, None]
        return self.out(F.scaled_dot_product_attention(self.query(x), keys, values, visible))


def test_each_layers_error_is_estimated_as_with_the_whole_cache(monkeypatch):
    calls = [(x, torch.arange(8) + 8 * (index % 3)) for index, x in enumerate(randn(6, 1, 8, 32))]
    program = export(Decoder(), *calls[0])

    def errors_and_longest_softmax():
        with torch.profiler.profile(record_shapes=True) as profile:
            quantized = exportslim.quantize(program, inputs=calls, scheme="dynamic_int8", measure=False)
        lengths = [
            x.input_shapes[0][-1] for x in profile.events() if x.name == "aten::_softmax_backward_data"
        ]
        return [layer.error for layer in quantized.report.quantization.layers], max(lengths)

    errors, longest = errors_and_longest_softmax()
    monkeypatch.setattr(bounded, "bound_attention", lambda *_, **__: None)
    whole, slots = errors_and_longest_softmax()
    assert (longest, slots) == (24, SLOTS)
    assert len(errors) == 4 and errors == pytest.approx(whole, rel=1e-3)
