"""Reading a tensor's updated rows on the GPU, which has no ``index_put``.

    new = index_put(cache, [positions], rows)    ->    new = where(is_written, rows, cache)

A decoder would else leave the GPU in every layer. A buffer still gets its rows in place, on the CPU, but
only once the GPU is done, so that no more than those rows comes back.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from exportslim.analysis.state import counts_from_the_start, note_counts_from_the_start
from exportslim.backends.forms import Rewriter
from exportslim.backends.vulkan.forms import from_the_start
from exportslim.driver.context import Context
from exportslim.graph import sizes
from exportslim.graph.dialect import Dialect
from exportslim.graph.nodes import Use, arguments, name_of, output_node, returned, shape_of, source_of
from exportslim.graph.tracing import Tracer

aten = torch.ops.aten

_MOST_COMPARISONS = 1 << 22


def select_updates(context: Context, rewriter: Rewriter) -> None:
    if context.editor.dialect is not Dialect.EDGE:
        return
    for update in context.candidates(lambda x: name_of(x) == "index_put" and not counts_from_the_start(x)):
        if rewriter.needs_a_form(update) and (selected := rewriter.built(update, [_selected])):
            for use in _write_backs(context, update):
                context.editor.rewire(use, _written_in_place(context, update))
            rewriter.commit(selected, "selected the updated rows, which the backend takes")
            context.discard(selected.values())


def _selected(
    operator: Any, x: Tensor, indices: Sequence[Any], rows: Tensor, accumulate: bool = False
) -> Any:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    (axis, index), is_one_vector = given[0], len(given) == 1 and given[0][1].dim() == 1
    if accumulate or not is_one_vector or index.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    extent, count = x.shape[axis], index.shape[0]
    if rows.dim() > x.dim() or sizes.hint(extent) * sizes.hint(count) > _MOST_COMPARISONS:
        return NotImplemented
    rows = rows.expand([*x.shape[:axis], count, *x.shape[axis + 1 :]])
    every = aten.arange.start_step(0, extent, 1, dtype=index.dtype)
    is_written = every.reshape(extent, 1) == from_the_start(index, extent)
    if not sizes.is_one(count):
        ranks = aten.arange.start_step(1, count + 1, 1, dtype=torch.float32)  # A row's last write counts.
        rows = aten.index.Tensor(rows, [*[None] * axis, (is_written.float() * ranks).argmax(-1)])
        is_written = is_written.any(-1, True)
    # Not every release's shader broadcasts.
    is_written = is_written.reshape([extent] + [1] * (x.dim() - axis - 1)).expand(x.shape)
    return torch.where(is_written, rows.expand(x.shape), x)


def _write_backs(context: Context, update: Node) -> list[Use]:
    """Return where the update is given as the new value of the buffer that it reads."""
    editor, graph = context.editor, update.graph
    if graph is not editor.module.graph or (name := editor.state_name(source_of(update))) is None:
        return []
    return [
        Use(output_node(graph), (0, index))
        for index, (spec, result) in enumerate(zip(editor.output_specs, returned(graph), strict=True))
        if result is update and spec.kind is OutputKind.BUFFER_MUTATION and spec.target == name
    ]


def _written_in_place(context: Context, update: Node) -> Node:
    """Return the update with positions that the GPU has wrapped, which saves the CPU five calls."""
    builder, tracer, extents = context.builder(update), Tracer(), shape_of(update)
    indices = [
        index and tracer.inline(builder, from_the_start, index, builder.size(extents[axis]))
        for axis, index in enumerate(arguments(update)["indices"])
    ]
    rebuilt = builder.rebuild(update, {"indices": indices})
    note_counts_from_the_start(rebuilt)
    return rebuilt
