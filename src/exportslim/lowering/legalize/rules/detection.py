"""torchvision's operators for detectors."""

from typing import Any

import torch
from torch import Tensor

from exportslim.lowering import private
from exportslim.lowering.legalize.rules.registry import RuleKind, legalizes
from exportslim.lowering.legalize.rules.tensors import along, padded, selection
from exportslim.lowering.sizes.bounds import planned_size


@legalizes("torchvision::nms", kind=RuleKind.EARLY)
def non_maximum_suppression(boxes: Tensor, scores: Tensor, threshold: float) -> Any:
    """One trip for each box that is kept, so that no table of all pairs is ever in memory."""
    count = scores.shape[0]
    if (most := planned_size(count)) is None:
        return NotImplemented
    # ExecuTorch takes no loop over a length that depends on data. The added boxes sort last and never wait.
    spare = most + 1 - count
    boxes = padded(boxes, 0, 0, spare).view(most + 1, 4)
    scores = padded(scores, 0, 0, spare, -torch.inf).view(most + 1)
    order = scores.sort(descending=True, stable=True).indices
    left, top, right, bottom = (side.clone() for side in boxes.index_select(0, order).unbind(1))
    areas = (right - left) * (bottom - top)

    def keep_best(waiting: Tensor, kept: Tensor, places: Tensor, areas: Tensor, *sides: Tensor) -> Any:
        best = waiting.to(torch.uint8).argmax(0, keepdim=True)
        left, top = (torch.maximum(side, side.index_select(0, best)) for side in sides[:2])
        right, bottom = (torch.minimum(side, side.index_select(0, best)) for side in sides[2:])
        shared = (right - left).relu() * (bottom - top).relu()
        overlaps = shared / (areas.index_select(0, best) + areas - shared) > threshold
        return waiting & ~(overlaps | (places == best)), kept | (places == best)

    places = torch.arange(most + 1)
    start = [places < count, places < 0]
    operands = [places, areas, left, top, right, bottom]
    _, kept = private.while_loop(lambda waiting, *_: waiting.any(), keep_best, start, operands)
    return selection(order, kept)


@legalizes("torchvision::roi_align")
def roi_align(
    x: Tensor, regions: Tensor, scale: float, height: int, width: int, samples: int, aligned: bool
) -> Any:
    if samples <= 0:
        return NotImplemented  # the number of samples then depends on each region's size
    rows, columns = x.shape[2:]
    corners = regions[:, 1:] * scale - (0.5 if aligned else 0)

    def taps(axis: int, bins: int, extent: Any) -> list[tuple[Tensor, Tensor]]:
        start, length = corners[:, axis, None], corners[:, axis + 2, None] - corners[:, axis, None]
        steps = (torch.arange(bins * samples).to(x.dtype) + 0.5) / (bins * samples)
        place = start + steps * (length if aligned else length.clamp(min=1))
        counts = ((place >= -1) & (place <= extent)).to(x.dtype)
        place = place.clamp(0, extent - 1)
        below, fraction = place.long(), place - place.floor()
        return [(below, (1 - fraction) * counts), ((below + 1).clamp(max=extent - 1), fraction * counts)]

    pixels, image = x.permute(0, 2, 3, 1).flatten(0, 2), regions[:, :1].long()
    total: Any = 0
    for row, row_weight in taps(1, height, rows):
        for column, column_weight in taps(0, width, columns):
            index = (image * rows + row)[:, :, None] * columns + column[:, None]
            weight = row_weight[:, :, None] * column_weight[:, None]
            total = total + pixels.index_select(0, index.flatten()) * weight.reshape(-1, 1)
    by_bin = total.view(regions.shape[0], height, samples, width, samples, x.shape[1])
    return by_bin.mean((2, 4)).permute(0, 3, 1, 2)


@legalizes("torchvision::deform_conv2d")
def deformable_convolution(
    x: Tensor, weight: Tensor, offsets: Tensor, mask: Tensor, bias: Tensor, *options: int
) -> Tensor:
    """Bilinear samples at the moved taps, read as whole rows of channels, and then one product."""
    strides, paddings, dilations = options[:2], options[2:4], options[4:6]
    groups, offset_groups, has_mask = options[6:]
    (batch, _, rows, columns), kernel, size = x.shape, weight.shape[2:], offsets.shape[2:]
    moves = offsets.reshape(batch, offset_groups, *kernel, 2, *size)

    def taps(axis: int, extent: Any) -> list[tuple[Tensor, Tensor]]:
        start = along(torch.arange(size[axis]) * strides[axis] - paddings[axis], axis - 2, 4)
        place = moves.select(4, axis) + (start + along(torch.arange(kernel[axis]) * dilations[axis], axis, 4))
        below = place.floor()
        pairs = [(below, 1 - (place - below)), (below + 1, place - below)]
        return [(at.long().clamp(0, extent - 1), share * ((at >= 0) & (at < extent))) for at, share in pairs]

    pixels = x.reshape(batch * offset_groups, -1, rows * columns).mT.flatten(0, 1)
    plane = torch.arange(batch * offset_groups).view(batch, offset_groups, 1, 1, 1, 1)
    total: Any = 0
    for row, row_share in taps(0, rows):
        for column, column_share in taps(1, columns):
            share = row_share * column_share * (mask.reshape(row.shape) if has_mask else 1)
            index = (plane * rows + row) * columns + column
            total = total + pixels.index_select(0, index.flatten()) * share.reshape(-1, 1)
    unfolded = total.view(batch * offset_groups, -1, pixels.shape[1]).mT.reshape(
        batch, groups, -1, size.numel()
    )
    product = weight.reshape(groups, weight.shape[0] // groups, -1) @ unfolded
    return product.reshape(batch, -1, *size) + bias[:, None, None]
