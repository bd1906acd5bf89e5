"""Convolution and pooling over three axes, from the same over two.

A volume is handled as a batch of frames, with its channels last. There the frames are a reshape away, and
the permutes cancel between layers on a backend that wants channels-last images.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from exportslim.graph import sizes
from exportslim.lowering.legalize.rules.registry import legalizes
from exportslim.lowering.legalize.rules.tensors import at_least_single, padded, part, per_axis, spread

aten = torch.ops.aten

Ints = Sequence[int]
OnImages = Callable[[Tensor], Tensor]

_FEW_CHANNELS = 16  # Up to here, adding up the taps' results takes longer than joining their frames.


def _channels_last(x: Tensor) -> Tensor:
    """Return ``[batch, depth, height, width, channels]``, with a batch of one if there was none."""
    return (x if x.dim() == 5 else x[None]).permute(0, 2, 3, 4, 1)


def _channels_first(volume: Tensor, like: Tensor) -> Tensor:
    volume = volume.permute(0, 4, 1, 2, 3)
    return volume if like.dim() == 5 else volume.squeeze(0)


def _frames(volume: Tensor) -> Tensor:
    return volume.flatten(0, 1).permute(0, 3, 1, 2)


def _from_frames(images: Tensor, like: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).unflatten(0, like.shape[:2])


def _columns(volume: Tensor) -> Tensor:
    """Return images whose rows are the volume's depth and whose columns are its pixels."""
    return volume.flatten(2, 3).permute(0, 3, 1, 2)


def _from_columns(images: Tensor, like: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).unflatten(2, like.shape[2:4])


def _separably(x: Tensor, over_frames: OnImages, over_depth: OnImages) -> Tensor:
    volume = _channels_last(x)
    volume = _from_frames(over_frames(_frames(volume)), volume)
    return _channels_first(_from_columns(over_depth(_columns(volume)), volume), x)


def _separably_with_indices(
    x: Tensor, over_frames: Callable[..., Any], over_depth: Callable[..., Any]
) -> Any:
    volume = _channels_last(x)
    values, pixel = (_from_frames(each, volume) for each in over_frames(_frames(volume)))
    best, place = over_depth(_columns(values))
    depth = place // (values.shape[2] * values.shape[3])
    index = depth * (x.shape[-2] * x.shape[-1]) + _columns(pixel).gather(2, depth)
    return tuple(_channels_first(_from_columns(each, values), x) for each in (best, index))


def _split(*arguments: tuple[Ints, int]) -> tuple[list[list[int]], list[list[int]]]:
    """Return arguments for the frames and for the depth. Each comes with the value that does nothing."""
    full = [(per_axis(given, 3), neutral) for given, neutral in arguments]
    return [given[1:] for given, _ in full], [[given[0], neutral] for given, neutral in full]


@legalizes(aten.avg_pool3d.default)
def avg_pool3d(
    x: Tensor,
    kernel_size: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    plane, depth = _split((kernel_size, 1), (stride or kernel_size, 1), (padding, 0))
    means = _separably(
        at_least_single(x) if x.is_floating_point() else x.double(),
        lambda images: aten.avg_pool2d(images, *plane, ceil_mode, count_include_pad, divisor_override and 1),
        lambda images: aten.avg_pool2d(images, *depth, ceil_mode, count_include_pad, divisor_override),
    )
    # Integers are truncated, so a whole mean must not come out a little short.
    return (means if x.is_floating_point() else means + means.sign() * 1e-6).to(x.dtype)


def _max_pools(
    pool: Any,
    kernel_size: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil: bool = False,
) -> tuple[OnImages, OnImages]:
    plane, depth = _split((kernel_size, 1), (stride or kernel_size, 1), (padding, 0), (dilation, 1))
    return lambda images: pool(images, *plane, ceil), lambda images: pool(images, *depth, ceil)


@legalizes(aten.max_pool3d.default)
def max_pool3d(x: Tensor, *window: Any) -> Tensor:
    return _separably(x, *_max_pools(aten.max_pool2d, *window))


@legalizes(aten.max_pool3d_with_indices.default)
def max_pool3d_with_indices(x: Tensor, *window: Any) -> tuple[Tensor, Tensor]:
    _, index = _separably_with_indices(x, *_max_pools(aten.max_pool2d_with_indices, *window))
    return max_pool3d(x, *window), index  # the indices' slower path is dead unless they are read


def _adaptive_pools(pool: Any, output_size: Ints) -> tuple[OnImages, OnImages]:
    depth, height, width = per_axis(output_size, 3)
    return lambda images: pool(images, [height, width]), lambda images: pool(images, [depth, height * width])


@legalizes(aten._adaptive_avg_pool3d.default)
def adaptive_avg_pool3d(x: Tensor, output_size: Ints) -> Tensor:
    return _separably(at_least_single(x), *_adaptive_pools(aten._adaptive_avg_pool2d, output_size)).to(
        x.dtype
    )


@legalizes(aten.adaptive_max_pool3d.default)
def adaptive_max_pool3d(x: Tensor, output_size: Ints) -> tuple[Tensor, Tensor]:
    return _separably_with_indices(x, *_adaptive_pools(aten.adaptive_max_pool2d, output_size))


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Tensor:
    """Return a 3-D convolution as the sum of a 2-D one for each tap along the depth.

    Frames of few channels are joined along them instead, for a single convolution.
    """
    stride, padding, dilation, extra = (
        per_axis(each, 3) for each in (stride, padding, dilation, output_padding)
    )
    volume, taps = _channels_last(x), weight.shape[2]

    def convolve(images: Tensor, kernel: Tensor, offset: Tensor | None, window: Sequence[Ints]) -> Tensor:
        steps, margins, gaps, extras = window
        if transposed:
            return F.conv_transpose2d(images, kernel, offset, steps, margins, extras, groups, gaps)
        return F.conv2d(images, kernel, offset, steps, margins, gaps, groups)

    plane, depth = _split((stride, 1), (padding, 0), (dilation, 1), (extra, 0))
    is_pointwise = [list(weight.shape[3:]), *plane] == [[1, 1], [1, 1], [0, 0], [1, 1], [0, 0]]
    if is_pointwise:
        return _channels_first(
            _from_columns(convolve(_columns(volume), weight[..., 0], bias, depth), volume), x
        )

    kernels, step, margin = weight.unbind(2), stride[0], padding[0]
    if transposed:  # along the depth, it is a convolution of the spread input with the reversed kernel
        reach = dilation[0] * (taps - 1)
        volume = padded(spread(volume, 1, step), 1, reach - margin, reach - margin + extra[0])
        kernels, step, margin = kernels[::-1], 1, 0
    if groups == 1 and sizes.hint(volume.shape[-1]) <= _FEW_CHANNELS:
        frames = [term.frames for term in _terms(volume, kernels, step, margin, dilation[0])]
        terms = [_Term(torch.cat(frames, -1), torch.cat(kernels, 0 if transposed else 1))]
    else:
        terms = _terms_without_padding(volume, kernels, step, margin, dilation[0])

    def convolved(term: _Term, offset: Tensor | None) -> Tensor:
        images = convolve(_frames(term.frames), term.kernel, offset, plane)
        return padded(_from_frames(images, term.frames), 1, term.before, term.after)

    return _channels_first(sum((convolved(term, None) for term in terms[1:]), convolved(terms[0], bias)), x)


class _Term(NamedTuple):
    """One tap's share of a convolution. It adds nothing to the first and last few frames of the result."""

    frames: Tensor
    kernel: Tensor
    before: int = 0
    after: int = 0


def _terms(volume: Tensor, kernels: Sequence[Tensor], step: int, margin: int, dilation: int) -> list[_Term]:
    volume, reach = padded(volume, 1, margin, margin), dilation * (len(kernels) - 1)
    return [
        _Term(part(volume, 1, tap * dilation, tap * dilation - reach or None, step), kernel)
        for tap, kernel in enumerate(kernels)
    ]


def _terms_without_padding(
    volume: Tensor, kernels: Sequence[Tensor], step: int, margin: int, dilation: int
) -> list[_Term]:
    """Return terms that multiply no frame of zeros, if one of them can reach every frame. It comes first."""
    depth, reach = volume.shape[1], dilation * (len(kernels) - 1)
    terms = []
    for tap, kernel in enumerate(kernels if sizes.is_static(depth) else ()):
        places = range(tap * dilation - margin, depth + margin + tap * dilation - reach, step)
        if inside := [place for place in places if 0 <= place < depth]:
            before = places.index(inside[0])
            frames = part(volume, 1, inside[0], inside[-1] + 1, step)
            terms.append(_Term(frames, kernel, before, len(places) - len(inside) - before))
    terms.sort(key=lambda term: term.before + term.after)
    has_whole_term = terms and terms[0].before == terms[0].after == 0
    return terms if has_whole_term else _terms(volume, kernels, step, margin, dilation)
