"""Keeping the backend from taking a reshape for an ``unsqueeze``.

Upstream fault: to a tensor that ends in an axis of length one, it adds the axis in the wrong place. So
``[32, 1]`` as ``[1, 1, 32]`` becomes ``[32, 1, 1]``, which then fails to broadcast, or broadcasts otherwise.
It leaves alone a shape that has a ``-1`` in it.
"""

from collections.abc import Iterator
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.graph import sizes
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import is_tensor, name_of, rank_of, shape_of, source_of
from exportslim.ops.elementwise import is_pointwise_on_a_tensor


def with_reshapes_shielded(program: ExportedProgram) -> ExportedProgram:
    if not any(map(_is_exposed, program.graph.nodes)):
        return program
    editor = Editor(program)
    for view in filter(_is_exposed, editor.module.graph.nodes):
        shape = shape_of(view)
        shape[shape.index(max(shape))] = -1
        view.update_arg(1, shape)
    return editor.finish_program()


def _is_exposed(node: Node) -> bool:
    shape: Any = node.args[1] if name_of(node) == "view" else None
    if not isinstance(shape, list | tuple) or not all(isinstance(size, int) and size > 0 for size in shape):
        return False
    shorter = (x for x in _sources(node) if 0 < rank_of(x) == len(shape) - 1)
    return max(shape, default=1) > 1 and any(sizes.is_one(shape_of(x)[-1]) for x in shorter)


def _sources(view: Node) -> Iterator[Node]:
    """Yield what the reshape may come to read, since the backend merges reshapes across unary calls."""
    x = view
    while x is view or name_of(x) in ("view", "expand", "clone", "alias") or _is_unary(x):
        yield (x := source_of(x))


def _is_unary(node: Node) -> bool:
    return is_pointwise_on_a_tensor(node) and sum(map(is_tensor, node.all_input_nodes)) == 1
