"""How the codes of a quantized tensor stand for floats: a scale and a zero point for each block."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from exportslim.graph import sizes
from exportslim.graph.nodes import arguments, shape_of
from exportslim.graph.sizes import Shape


class Scaling(NamedTuple):
    """A value is ``(code - zero_point) * scale``.

    Both tensors have the rank of the codes, and one entry along an axis for each block that it is cut into.
    ``zero_points`` is None if all are zero.
    """

    scales: Tensor
    zero_points: Tensor | None


def scaling_of(conversion: Node, stored: Callable[[Node], Tensor | None]) -> Scaling | None:
    """Return the scaling of a quantize or dequantize of any granularity, if ``stored`` has its parameters."""
    args, shape = arguments(conversion), shape_of(conversion)
    scales, zero_points = (
        stored(given) if isinstance(given, Node) else torch.tensor(given or 0)
        for given in (args.get(name, args.get(f"{name}s")) for name in ("scale", "zero_point"))
    )
    if scales is None or zero_points is None or sizes.is_empty(shape):
        return None
    if "block_size" in args:
        counts = [size // block for size, block in zip(shape, args["block_size"], strict=True)]
    elif "group_size" in args:
        counts = [*shape[:-1], scales.numel() // sizes.product(shape[:-1])]
    else:
        axis = args["axis"] % len(shape) if "axis" in args else None
        counts = [size if dim == axis else 1 for dim, size in enumerate(shape)]
    is_symmetric = not zero_points.any()
    if scales.numel() != sizes.product(counts) or not (is_symmetric or zero_points.numel() == scales.numel()):
        return None
    return Scaling(
        scales.detach().float().reshape(counts), None if is_symmetric else zero_points.reshape(counts)
    )


class Blocks:
    """A tensor with one axis that counts each axis's blocks and one inside them, where it has both."""

    def __init__(self, tensor: Tensor, block: Shape):
        shape: list[Any] = []
        self.inner_axes = []
        for size, extent in zip(tensor.shape, block, strict=True):
            is_split = not sizes.is_one(extent) and not sizes.same(size, extent)
            shape += [size // extent, extent] if is_split else [size]
            if not sizes.is_one(extent):
                self.inner_axes.append(len(shape) - 1)
        self.values = tensor.reshape(shape)

    def spread(self, parameters: Tensor) -> Tensor:
        """Return the parameter of each block in a form that broadcasts to ``values``."""
        return parameters.reshape([1 if i in self.inner_axes else n for i, n in enumerate(self.values.shape)])


def by_block(combine: Callable[[Tensor, Tensor], Tensor], codes: Tensor, parameters: Tensor) -> Tensor:
    """Combine each code with its block's entry in one of the tensors of a ``Scaling``."""
    blocks = Blocks(codes, [size // count for size, count in zip(codes.shape, parameters.shape, strict=True)])
    return combine(blocks.values, blocks.spread(parameters)).reshape(codes.shape)
