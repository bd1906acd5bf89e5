import pytest

from tests.kit import Model, randn
from tests.lowering.running import lower_and_check
from tests.quantizing import channel_parameters, dq_channels, q_channels

pytest.importorskip("executorch")


def test_channels_are_quantized_with_single_precision_scales():
    body = lambda m, x: dq_channels(q_channels(x, m.scales, m.zeros, 1), m.scales, m.zeros, 1)
    lower_and_check(Model(body, **channel_parameters(4)), [(randn(3, 4),)], "portable")
