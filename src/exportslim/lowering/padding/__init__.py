"""Running a network on the real positions of a padded input alone.

    (encoder(x, mask) * mask).sum(1)    ->    (spread(encoder(x[:, real], mask[:, real])) * mask).sum(1)

Most layers treat each position by itself, and attention gives no weight to a key that its mask hides. So a
position is needed only if some query sees it, or if something after the network reads it. Which those are is
found in each call, from the masks themselves, so holes and padding on either side are all alike.

    masks.py        finds the attentions whose keys an input can hide
    demand.py       proves which tensors are read at the needed positions alone
    selection.py    emits the calls that list the needed positions
    compaction.py   rebuilds those tensors on that list
"""

from collections.abc import Iterable

from torch.fx import Node

from exportslim.graph import sizes
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import operator_of
from exportslim.lowering.kernels import Kernels
from exportslim.lowering.padding.compaction import compact
from exportslim.lowering.padding.demand import Demand
from exportslim.lowering.padding.masks import Masks
from exportslim.lowering.padding.selection import KERNELS, select_positions
from exportslim.ops.work import work_of

_FEWEST_OPERATIONS = 20e6  # Below this, listing the positions would slow a full call down.
_LEAST_SHARE = 0.5  # of the arithmetic outside attention, which must be in calls that skip positions


def skip_padding(editor: Editor, kernels: Kernels) -> None:
    """Rewrite a flat program once for each length that has a mask."""
    editor.journal.begin("padding")
    if _arithmetic(editor.module.graph.nodes) < _FEWEST_OPERATIONS:
        return
    tried = set()
    while masks := next((x for x in Masks.of(editor) if sizes.key(x.length) not in tried), None):
        tried.add(sizes.key(masks.length))
        demand, first = Demand(editor, masks), masks.attentions[0].softmax
        products = {x.node for each in masks.attentions for x in (each.product, each.mix)}
        saved = _arithmetic({site.node for site in demand.compact} - products)
        if saved < _LEAST_SHARE * _arithmetic(set(editor.module.graph.nodes) - products):
            editor.journal.skipped(first, f"the padded positions are computed too: {demand.obstacle}")
        elif lacking := [name for name in KERNELS if not kernels.has(name)]:
            editor.journal.skipped(first, f"skipping the padded positions needs the kernel {lacking[0]}")
        else:
            editor.journal.changed(first, "computed only the positions that a call does not pad")
            selection = select_positions(editor, masks, demand)
            compact(editor, demand, selection)
            tried.add(sizes.key(selection.count))


def _arithmetic(nodes: Iterable[Node]) -> float:
    return sum(work.arithmetic for node in nodes if operator_of(node) and (work := work_of(node)))
