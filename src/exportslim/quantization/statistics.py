"""What calibration learns of one layer: what it reads, weighted by how much the outputs depend on it.

A row is the vector that one position multiplies with the weights: a token, or a convolution's patch.
Its importance is the squared norm of the gradient at its result. So a padding token counts for
nothing, and a class token for much.
"""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from exportslim.graph.nodes import arguments
from exportslim.quantization.layers import Layer, Site
from exportslim.spooling import spooled_zeros

_WIDEST_BLOCK = 640  # of the covariance, which so takes less memory than the weights
_ROWS_A_CALL = 512
_ROWS_KEPT = 128
_DAMPING = 0.01


def priority_sample(weights: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return up to ``count`` indices, and new weights for them that keep any weighted sum unbiased."""
    if len(weights) <= count:
        return torch.arange(len(weights)), weights
    priorities, indices = (weights / (1 - torch.rand(len(weights), generator=generator))).topk(count + 1)
    return indices[:-1], weights[indices[:-1]].clamp(min=priorities[-1])


def row_steps(rows: Tensor) -> Tensor:
    """Return the step that dynamic int8 gives each row."""
    return (rows.amax(-1).clamp(min=0) - rows.amin(-1).clamp(max=0)) / 255


@dataclass(frozen=True)
class Factors:
    """The damped covariance of a layer's rows as ``L D L^T``, in diagonal blocks.

    Attributes:
        order: The columns of each block by rising variance, as ``[groups, blocks, width]``.
        lower: ``L`` in that order, as ``[groups, blocks, width, width]``.
        variances: ``D`` by column, as ``[groups, columns]``: what a squared error in a weight
            costs once the columns that are rounded after it have made up for it.
    """

    order: Tensor
    lower: Tensor
    variances: Tensor


class ProductStatistics:
    """Of all the products that read one weight.

    Attributes:
        importance: That of all rows together.
        by_output: The same, by the channel of the result.
        by_input: The summed squares of the gradient at the input, by its channel.
        sample: Some rows of a linear layer, chosen by the error that their rounding makes.
        sample_importance: What each of them stands for.
        image_variance: The squared error in the outputs when a convolution's input is dynamic int8.
    """

    def __init__(self, layer: Layer, generator: torch.Generator, on_disk: bool = False):
        outputs, columns = layer.matrix.shape
        width = max(n for n in range(1, min(columns, _WIDEST_BLOCK) + 1) if columns % n == 0)
        self._blocks = (layer.products[0].groups, columns // width, width)
        self._generator = generator
        self._origin: Tensor | None = None  # moments about a point near the mean do not cancel
        self._first = torch.zeros(self._blocks)
        self._second = (spooled_zeros if on_disk else torch.zeros)(*self._blocks, width)
        self._squared_importance = 0.0
        self.importance = self.image_variance = 0.0
        self.by_output, self.by_input = torch.zeros(outputs), torch.zeros(columns)
        self.sample, self.sample_importance = torch.zeros(0, columns), torch.zeros(0)

    def add(self, site: Site, source: Tensor, at_source: Tensor, at_result: Tensor) -> None:
        """Take in one call's input, and the gradients at its input and its result."""
        at_result = at_result.movedim(1, -1) if site.is_convolution else at_result
        squares = at_result.square().reshape(-1, len(self.by_output))
        importance = squares.sum(1)
        self.by_output += squares.sum(0)
        chosen, weights = priority_sample(importance, _ROWS_A_CALL, self._generator)
        if site.is_convolution:
            self._add_moments(_patches(site, source, chosen), weights)
            at_images = (at_source * (source != 0)).square().flatten(1).sum(1)  # zero is exact
            self.image_variance += float(at_images @ row_steps(source.flatten(1)).square()) / 12
            return
        rows = source.reshape(-1, len(self.by_input))
        self.by_input += at_source.square().reshape(rows.shape).sum(0)
        self._add_moments(rows[chosen], weights)
        self._add_to_sample(rows, importance)

    def _add_moments(self, rows: Tensor, weights: Tensor) -> None:
        blocks = rows.view(-1, *self._blocks)
        if self._origin is None:
            self._origin = blocks.mean(0)
        centred = (blocks - self._origin).flatten(1, 2).transpose(0, 1)
        weighted = centred * weights[:, None]
        self._first += weighted.sum(1).view(self._blocks)
        self._second.flatten(0, 1).baddbmm_(weighted.mT, centred)
        self.importance += float(weights.sum())
        self._squared_importance += float(weights.double().square().sum())

    def _add_to_sample(self, rows: Tensor, importance: Tensor) -> None:
        rows, importance = torch.cat([self.sample, rows]), torch.cat([self.sample_importance, importance])
        squared_steps = row_steps(rows).square().clamp(min=1e-20)
        kept, errors = priority_sample(importance * squared_steps, _ROWS_KEPT, self._generator)
        self.sample, self.sample_importance = rows[kept], errors / squared_steps[kept]

    def drop_sample(self) -> None:
        """Free the rows that only the estimate of the error needs."""
        self.sample, self.sample_importance = self.sample[:0].clone(), torch.zeros(0)

    @property
    def is_usable(self) -> bool:
        return self.importance > 0 and bool(self._first.isfinite().all())

    @property
    def mean(self) -> Tensor:
        """The weighted mean row, as ``[groups, columns]``."""
        assert self._origin is not None
        return (self._origin + self._first / self.importance).flatten(1)

    @functools.cached_property
    def factors(self) -> Factors:
        """Reading this ends the calibration: the factors take the moments' memory."""
        covariance, lower = self._damped_covariance(), self._second
        del self._second
        order = covariance.diagonal(dim1=-2, dim2=-1).argsort(-1)
        covariance = covariance.take_along_dim(order[..., None], -2).take_along_dim(order[..., None, :], -1)
        root = torch.linalg.cholesky(covariance)
        pivots = root.diagonal(dim1=-2, dim2=-1)
        variances = torch.empty_like(pivots).scatter_(-1, order, pivots.square()).flatten(1)
        return Factors(order, lower.copy_(root).div_(pivots[..., None, :]), variances.float())

    def _damped_covariance(self) -> Tensor:
        """With few rows, correlations are mostly chance and the mean is unsure, so both are discounted."""
        offset = self._first.double() / self.importance
        covariance = self._second.double() / self.importance - offset[..., None] * offset[..., None, :]
        rows, width = self.importance**2 / self._squared_importance, self._blocks[-1]
        variances = covariance.diagonal(dim1=-2, dim2=-1).clamp(min=0)
        variances = variances + (self.mean.view(self._blocks) / rows).square()
        covariance *= 1 - max(width / (width + 4 * rows), _DAMPING)
        floor = _DAMPING * variances.mean((1, 2), keepdim=True) + 1e-30
        covariance.diagonal(dim1=-2, dim2=-1).copy_(variances + floor)
        return covariance


class LookupStatistics:
    """The summed squares of the gradient at a table's rows, by row and by column."""

    def __init__(self, layer: Layer):
        self.by_row, self.by_column = (torch.zeros(size) for size in layer.matrix.shape)

    def add(self, indices: Tensor, at_result: Tensor) -> None:
        squares = at_result.square().reshape(-1, len(self.by_column))
        self.by_row.index_add_(0, indices.flatten(), squares.sum(1))
        self.by_column += squares.sum(0)

    @property
    def is_usable(self) -> bool:
        return bool(self.by_row.any())


def _patches(site: Site, source: Tensor, positions: Tensor) -> Tensor:
    """Return the rows of a convolution at some flat positions of its result."""
    args, kernel = arguments(site.node), site.weight.shape[2:]
    strides, dilations = (_for_each_axis(args[name], len(kernel)) for name in ("stride", "dilation"))
    spans = [dilation * (size - 1) + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    if args["padding"] == "same":
        pads = [((span - 1) // 2, span // 2) for span in spans]
    else:
        sizes = [0] if args["padding"] == "valid" else args["padding"]
        pads = [(size, size) for size in _for_each_axis(sizes, len(kernel))]
    windows = F.pad(source, [size for pad in reversed(pads) for size in pad])
    for axis, (span, stride, dilation) in enumerate(zip(spans, strides, dilations, strict=True)):
        windows = windows.unfold(2 + axis, span, stride)[..., ::dilation]
    windows = windows.movedim(1, 1 + len(kernel))
    return windows[torch.unravel_index(positions, windows.shape[: 1 + len(kernel)])].flatten(1)


def _for_each_axis(values: list[int], count: int) -> list[int]:
    return list(values) * count if len(values) == 1 else list(values)
