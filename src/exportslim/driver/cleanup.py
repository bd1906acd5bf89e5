"""Erasing what a rewrite has left unused."""

from collections.abc import Callable, Iterable

from torch.fx import Node

from exportslim.graph.editor import Editor
from exportslim.ops import effects


def erase_unused(
    editor: Editor, nodes: Iterable[Node], is_pure: Callable[[Node], bool] = effects.is_pure
) -> None:
    """Erase those of the nodes that nothing uses, and then whatever only they used, weights included."""
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node.users or node in editor.erased or node.op == "output":
            continue
        if node.op == "placeholder":
            may_go = editor.signature is not None and editor.signature.stored(node) is not None
        else:
            may_go = is_pure(node) or effects.is_metadata_check(node)
        if may_go:
            waiting += node.all_input_nodes
            editor.erase(node)
