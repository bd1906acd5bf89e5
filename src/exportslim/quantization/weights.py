"""A layer's final weights in one option: rounded, with the mean error taken out of the bias."""

from dataclasses import dataclass

import torch
from torch import Tensor

from exportslim.backends.quantization import Precision
from exportslim.quantization.calibration import Calibration
from exportslim.quantization.options import Option
from exportslim.quantization.rounding import RoundedWeight, round_weight
from exportslim.spooling import spooled

_LARGEST_BIAS_CODE = 2**29  # a static kernel holds the bias as int32, in steps of input times weight
_WEIGHTS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class QuantizedWeight:
    """``offset`` is added to the bias of each product that reads the weight."""

    rounded: RoundedWeight
    offset: Tensor | None

    def spooled(self) -> "QuantizedWeight":
        return QuantizedWeight(
            RoundedWeight(*map(spooled, (self.rounded.codes, self.rounded.steps))), self.offset
        )


def quantized_weight(option: Option, calibration: Calibration) -> QuantizedWeight:
    layer, smoothing = option.layer, option.smoothing
    statistics = calibration.products.get(layer)
    if statistics is None:
        return QuantizedWeight(round_weight(layer.matrix, option.precision, None), None)
    scales = smoothing.scales if smoothing else None
    least_steps = _least_steps(option, calibration) if option.precision is Precision.STATIC_INT8 else None
    rounded = round_weight(layer.matrix, option.precision, statistics.factors, scales, least_steps)

    mean = smoothed = statistics.mean
    if smoothing:
        smoothed = (mean if smoothing.shifts is None else mean - smoothing.shifts) / smoothing.scales
    groups = torch.arange(len(layer.matrix)) // (len(layer.matrix) // len(mean))
    offsets = []
    count = max(_WEIGHTS_AT_ONCE // layer.matrix.shape[1], 1)
    parts = (x.split(count) for x in (layer.matrix, rounded.codes, rounded.steps, groups))
    for exact, codes, steps, group in zip(*parts, strict=True):
        restored = (codes.unflatten(1, (steps.shape[1], -1)) * steps[..., None]).flatten(1)
        rows = group if len(mean) > 1 else 0
        offsets.append((exact * mean[rows] - restored * smoothed[rows]).sum(1))
    return QuantizedWeight(rounded, torch.cat(offsets))


def _least_steps(option: Option, calibration: Calibration) -> Tensor:
    least = torch.zeros(len(option.layer.matrix))
    for site in option.layer.products:
        if site.bias is not None:
            input_step, _ = calibration.ranges[site.input].parameters
            least = least.maximum(site.bias.abs() / (input_step * _LARGEST_BIAS_CODE))
    return least
