"""Slices whose bounds the program computes: two operators that stand in for ExecuTorch's until it emits.

    size(x, "u0")                      ->    x.item()
    window(x, dim, start, length)      ->    narrow_copy(x, dim, start, length)

ExecuTorch retraces a program many times. Each time ``item`` would give a new symbol with no bounds, and a
slice another. ``size`` always gives the symbol that it names, and ``window`` takes its length on trust.
"""

from typing import Any

import torch
from torch.fx import Node

from exportslim.graph import private, sizes
from exportslim.graph.builder import Builder
from exportslim.graph.nodes import value_of
from exportslim.graph.spans import Span

aten = torch.ops.aten


def _blank_window(x: torch.Tensor, dim: int, start: Any, length: Any) -> torch.Tensor:
    return x.new_empty([*x.shape[:dim], length, *x.shape[dim + 1 :]])


_library = torch.library.Library("exportslim", "FRAGMENT")
_library.define("size(Tensor x, str symbol) -> SymInt")
_library.define("window(Tensor x, int dim, SymInt start, SymInt length) -> Tensor")
_library.impl("size", lambda x, symbol: int(x), "CPU")
_library.impl("window", torch.narrow_copy, "CPU")
torch.library.register_fake("exportslim::size", private.symbol_named, lib=_library)
torch.library.register_fake("exportslim::window", _blank_window, lib=_library)
size, window = torch.ops.exportslim.size.default, torch.ops.exportslim.window.default


def size_from(builder: Builder, x: Node, least: int, most: int) -> torch.SymInt:
    """Return an integer tensor's one element as a size, which must lie between the two limits."""
    node = builder.call(size, x, private.new_symbol(builder.editor.fake_mode, least, most))
    builder.editor.symbols(node.graph).bind(node)
    return value_of(node)


def sliced(builder: Builder, x: Node, dim: int, span: Span) -> Node:
    """Return a span, with a step of one, that lies within the axis."""
    if sizes.is_static(span.start, span.count) or span.covers(value_of(x).shape[dim]):
        return builder.slice(x, dim, span)
    return builder.call(window, x, dim, span.start, span.count)
