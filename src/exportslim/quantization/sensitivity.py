"""The squared relative error that one layer in one precision adds to the outputs, with nothing rounded yet.

Rounding to a step ``s`` is taken as noise of variance ``s^2 / 12``, independent between values. So the
figures of several layers add up.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from exportslim.backends.quantization import Precision
from exportslim.quantization.calibration import Calibration
from exportslim.quantization.layers import Layer
from exportslim.quantization.rounding import steps_of
from exportslim.quantization.statistics import priority_sample, row_steps

DYNAMIC_PRECISIONS = (Precision.DYNAMIC_INT8, Precision.INT4)

_WEIGHT_ROWS = 256


@dataclass(frozen=True, eq=False)
class Smoothing:
    """The layer reads ``(x - shifts) / scales``, and its weights and bias make up for that."""

    scales: Tensor
    shifts: Tensor | None = None


class Sensitivity:
    def __init__(self, layer: Layer, calibration: Calibration):
        self._layer, self._ranges = layer, calibration.ranges
        self.products, self._lookups = calibration.products.get(layer), calibration.lookups.get(layer)
        # For each kind of reader: some rows of the weight, what each stands for, and each column's share.
        self._terms: list[tuple[Tensor, Tensor, Tensor]] = []
        if self.products and self.products.is_usable:
            rows, weights = priority_sample(self.products.by_output, _WEIGHT_ROWS, calibration.generator)
            variances = self.products.factors.variances
            group = rows // (len(layer.matrix) // len(variances))
            self._terms.append((rows, weights, variances[group] if len(variances) > 1 else variances))
        if self._lookups and self._lookups.is_usable:
            rows, weights = priority_sample(self._lookups.by_row, _WEIGHT_ROWS, calibration.generator)
            self._terms.append((rows, weights, self._lookups.by_column[None] / self._lookups.by_column.sum()))

    @property
    def is_known(self) -> bool:
        """False if no call reached the layer with finite values."""
        return all(each.is_usable for each in (self.products, self._lookups) if each)

    @property
    def can_be_smoothed(self) -> bool:
        return self.products is not None and not self._layer.is_convolution

    def variance(self, precision: Precision, smoothing: Smoothing | None = None) -> float:
        total = self._of_weights(precision, smoothing)
        if precision is Precision.STATIC_INT8:
            total += sum(each.variance for site in self._layer.products for each in self._ranges.around(site))
        elif precision in DYNAMIC_PRECISIONS and self.products:
            total += self._of_dynamic_inputs(smoothing)
        return total

    def _of_weights(self, precision: Precision, smoothing: Smoothing | None) -> float:
        scales = smoothing.scales if smoothing else torch.ones(())
        total = 0.0
        for rows, by_row, by_column in self._terms:
            weights = self._layer.matrix[rows].float()
            if precision is Precision.WEIGHT_FLOAT16:
                total += float(by_row @ ((weights - weights.half()).square() * by_column).sum(1))
                continue
            steps = steps_of(weights * scales, precision)
            by_group = (by_column / scales.square()).unflatten(1, (steps.shape[1], -1)).sum(2)
            total += float(by_row @ (steps.square() * by_group).sum(1)) / 12
        return total

    def _of_dynamic_inputs(self, smoothing: Smoothing | None) -> float:
        assert self.products
        if self._layer.is_convolution:
            return self.products.image_variance
        rows, by_column = self.products.sample, self.products.by_input / self.products.importance
        if smoothing:
            rows = (rows if smoothing.shifts is None else rows - smoothing.shifts) / smoothing.scales
            by_column = by_column * smoothing.scales.square()
        return float(self.products.sample_importance @ row_steps(rows).square() * by_column.sum()) / 12
