"""The layout in which a tensor crosses into or out of a body.

ATen's strides say little about the edge dialect's, where a permute copies. So each piece is lowered
for a declared layout, and stitching copies any tensor that turns out to have the other one.
"""

from typing import Any

import torch
from torch.fx import Node

from exportslim.graph import private, sizes
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import value_of

_CHANNELS_LAST = [0, 2, 3, 1]


def format_of(value: Any) -> torch.memory_format:
    is_channels_last = (
        isinstance(value, torch.Tensor)
        and value.dim() == len(_CHANNELS_LAST)
        and sizes.is_one(value.stride(1))
        and sizes.same(value.stride(3), value.shape[1])
        and not sizes.is_one(value.shape[1])
        and not sizes.is_one(value.shape[2] * value.shape[3])
    )
    return torch.channels_last if is_channels_last else torch.contiguous_format


def asks_for_channels_last(editor: Editor) -> bool:
    """Whether the program is given such a tensor or names the format, and does not only permute."""
    return any(
        torch.channels_last in node.kwargs.values()
        or (node.op == "placeholder" and format_of(value_of(node)) == torch.channels_last)
        for node in editor.module.graph.nodes
    )


def blank(editor: Editor, like: torch.Tensor, memory_format: torch.memory_format) -> torch.Tensor:
    with private.faking(editor.fake_mode):
        return torch.empty(like.shape, dtype=like.dtype, device=like.device, memory_format=memory_format)


def copied(builder: Builder, x: Node, memory_format: torch.memory_format) -> Node:
    if memory_format == torch.contiguous_format:
        return builder.clone(x)
    if builder.editor.copies_name_dim_order:
        return builder.call(torch.ops.dim_order_ops._clone_dim_order.default, x, dim_order=_CHANNELS_LAST)
    return builder.call(torch.ops.aten.clone.default, x, memory_format=memory_format)


def in_format(builder: Builder, x: Any, memory_format: torch.memory_format) -> Any:
    return x if format_of(value_of(x)) == memory_format else copied(builder, x, memory_format)
