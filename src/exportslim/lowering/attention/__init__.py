"""Attention computed only where its mask lets it be read, and in tiles.

    softmax(q @ cache.mT + mask) @ values    ->    softmax(q @ cache[:n].mT + mask[:, :n]) @ values[:n]

It runs after all optimization, just before a delegate takes its regions: a size that depends on data would be
a barrier to the passes, and they would merge the tiles again.
"""

from exportslim.analysis.attention import Attention, attention_around
from exportslim.analysis.ranges import Ranges
from exportslim.driver.cleanup import erase_unused
from exportslim.graph import sizes
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import operator_of
from exportslim.lowering.attention.bounds import KERNELS, Bounds
from exportslim.lowering.attention.masks import expose_masks, narrow_guards
from exportslim.lowering.attention.narrowing import SharingBuilder
from exportslim.lowering.attention.tiles import in_tiles
from exportslim.lowering.attention.tiling import tiling_of
from exportslim.lowering.kernels import Kernels
from exportslim.lowering.sizes import windows
from exportslim.ops import effects


def bound_attention(editor: Editor, kernels: Kernels, by_head: bool = True) -> None:
    """``by_head`` splits a cache into its heads, which a delegate can read where they lie."""
    graph = editor.module.graph
    editor.journal.begin("attention")
    softmaxes = [node for node in graph.nodes if attention_around(node)]
    if not softmaxes:
        return
    for size in [node for node in graph.nodes if operator_of(node) is windows.size]:
        editor.symbols(graph).bind(size)  # An earlier stage may have made the number of positions one.
    expose_masks(editor, softmaxes)
    _erase_unused(editor)
    builder = SharingBuilder(editor, softmaxes[0], hoists=True)
    bounds = Bounds(builder, Ranges(editor), can_compute=all(map(kernels.has, KERNELS)))
    narrow_guards(bounds, softmaxes)
    for softmax in softmaxes:
        editor.focus = builder.origin = softmax
        if (attention := attention_around(softmax)) and editor.symbols(graph).explain(softmax):
            _rewrite(editor, attention, bounds, by_head)
    _erase_unused(editor)


def _rewrite(editor: Editor, attention: Attention, bounds: Bounds, by_head: bool) -> None:
    tiling = tiling_of(attention, bounds, by_head)
    spans = [span for span in tiling.keys.values() if not span.covers(attention.length)]
    if spans:
        when = "" if all(sizes.is_static(span.count) for span in spans) else ", as found at run time"
        editor.journal.changed(attention.softmax, f"attended only to the keys that the mask leaves{when}")
    if tiling.count > 1:
        editor.journal.changed(attention.softmax, "ran attention in tiles")
    if spans or tiling.count > 1:
        editor.replace(attention.mix.node, in_tiles(attention, tiling, bounds))


def _erase_unused(editor: Editor) -> None:
    stand_ins = (windows.size, windows.window)
    erase_unused(
        editor, editor.module.graph.nodes, lambda x: effects.is_pure(x) or operator_of(x) in stand_ins
    )
