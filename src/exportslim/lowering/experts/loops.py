"""Joining the turns of an unrolled loop over experts into one pick.

    for e, expert in enumerate(experts):
        tokens, _ = where(chosen == e)                    ->    parts = [expert(x[all_tokens]) ...]
        out = out.index_add(0, tokens, expert(x[tokens]))       out = out + parts[chosen].sum(1)

Each element of ``chosen`` equals one expert at most, so the number of rows that all turns add is known.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from exportslim.driver.cleanup import erase_unused
from exportslim.graph import sizes
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import (
    arguments,
    dtype_of,
    is_getitem,
    is_tensor,
    name_of,
    rank_of,
    shape_of,
    source_of,
)
from exportslim.lowering.experts.masks import Coordinate, Mask, coordinates_of, mask_of
from exportslim.lowering.experts.picks import flattened, numbered, picked
from exportslim.lowering.experts.rows import OtherRows
from exportslim.lowering.experts.stacks import MOST_EXPERTS
from exportslim.lowering.legalize.legality import Keeps
from exportslim.ops import effects

aten = torch.ops.aten

_ASSERTIONS = (
    "_assert_scalar",
    "_assert_tensor_metadata",
    "sym_constrain_range",
    "sym_constrain_range_for_size",
)
_ZEROS = ("zeros", "zeros_like", "new_zeros")


@dataclass(frozen=True)
class _Turn:
    """A call that adds ``values`` to the rows of ``base`` that a mask selects, or overwrites those.

    Attributes:
        axes: The axes of ``chosen`` that are the leading ones of ``base``.
        readers: The calls of this turn that read ``base``.
    """

    node: Node
    base: Node
    values: Node
    mask: Mask
    axes: tuple[int, ...]
    overwrites: bool
    readers: tuple[Node, ...]

    def follows(self, other: "_Turn") -> bool:
        is_alike = [(x.mask.chosen, x.mask.axes, x.axes, x.overwrites) for x in (self, other)]
        return is_alike[0] == is_alike[1] and set(_readers_of(other.node)) == set(self.readers)


class _NotByRows(Exception):
    """An expert's result does not follow from its tokens one by one."""


def may_loop(nodes: Sequence[Node]) -> bool:
    return any(map(effects.binds_a_symbol, nodes)) and len({mask_of(node) for node in nodes} - {None}) > 1


def join_loops(editor: Editor, takes: Keeps) -> None:
    """The program must be functional. ``takes`` says whether the delegate will run a call."""
    loops: dict[Node, list[_Turn]] = {}  # by the last turn so far
    for turn in filter(None, map(_turn_at, list(editor.nodes()))):
        earlier = loops.get(turn.base, [])
        is_new = all(turn.mask.expert != each.mask.expert for each in earlier)
        continues = earlier and is_new and turn.follows(earlier[-1])
        loops[turn.node] = [*(loops.pop(turn.base) if continues else ()), turn]
    for turns in (each for each in loops.values() if len(each) > 1):
        # An operand may be the result of a loop that was replaced since.
        _join(editor, list(filter(None, (_turn_at(each.node) for each in turns))), takes)


def _join(editor: Editor, turns: list[_Turn], takes: Keeps) -> None:
    first, last = turns[0], turns[-1]
    starts_blank = name_of(first.base) in _ZEROS or effects.is_uninitialized(first.base)
    if first.overwrites and not starts_blank:
        return
    builder = Builder(editor, last.node)
    try:
        result = _Joiner(builder, first.mask, takes).sum_of(turns)
    except _NotByRows:
        erase_unused(editor, builder.created)
        return
    editor.replace(last.node, result if starts_blank else builder.call(aten.add.Tensor, first.base, result))
    _erase_what_is_unread(editor, last.node.graph)


def _turn_at(node: Node) -> _Turn | None:
    if name_of(node) not in ("index_add", "index_put"):
        return None
    args, base, found = arguments(node), source_of(node), _coordinates_in(node)
    values = args["source" if "source" in args else "values"]
    if found is None or None in found or args.get("alpha", 1) != 1:
        return None
    coordinates = [each for each in found if each]
    mask, axes = coordinates[0].mask, tuple(each.axis for each in coordinates)
    shape = shape_of(mask.chosen)
    others = [axis for axis in range(len(shape)) if axis not in axes]
    is_aligned = list(axes) == sorted(set(axes)) and all(each.mask == mask for each in coordinates)
    has_rows = rank_of(values) == 2 and sizes.depends_on_data(shape_of(values)[0])
    if not (
        is_aligned and has_rows and dtype_of(values) == dtype_of(base) and dtype_of(base).is_floating_point
    ):
        return None
    if not sizes.same_shape(shape_of(base), [*(shape[axis] for axis in axes), shape_of(values)[1]]):
        return None
    # A row that matches twice is selected once, but would be picked twice.
    if not all(mask.matches_once_along(axis) for axis in others if axis not in mask.axes):
        return None
    if len(set(others) - set(mask.axes)) > 1 or (mask.expert or 0) >= MOST_EXPERTS:
        return None
    if args.get("accumulate", True):
        return _Turn(node, base, values, mask, axes, False, (node,))
    if added := _addend_of(values, base, found):
        is_unique = len(others) <= 1 and all(map(mask.matches_once_along, others))
        return _Turn(node, base, added[1], mask, axes, False, (node, added[0])) if is_unique else None
    is_alone = all(sizes.is_one(shape[axis]) for axis in others)
    return _Turn(node, base, values, mask, axes, True, (node,)) if is_alone else None


def _addend_of(values: Node, base: Node, coordinates: list[Coordinate | None]) -> tuple[Node, Node] | None:
    """Return the two terms of ``base[index] + addend``, which is how ``base[index] += addend`` arrives."""
    if name_of(values) != "add" or arguments(values)["alpha"] != 1:
        return None
    old, addend = values.args[:2]
    assert isinstance(old, Node)
    if not isinstance(addend, Node) or not is_tensor(addend) or dtype_of(addend) != dtype_of(base):
        return None
    is_read = name_of(old) == "index" and source_of(old) is base and _coordinates_in(old) == coordinates
    is_whole = rank_of(addend) == 2 and sizes.depends_on_data(shape_of(addend)[0])
    return (old, addend) if is_read and is_whole and shape_of(addend)[1] == shape_of(base)[-1] else None


def _coordinates_in(node: Node) -> list[Coordinate | None] | None:
    """Return what a call indexes each leading axis by. An entry of None takes the whole axis."""
    args = arguments(node)
    indices = args.get("indices") or [*[None] * (args["dim"] % max(rank_of(node), 1)), args["index"]]
    found: list[Coordinate | None] = []
    for index in indices:
        if index is not None and (coordinates := coordinates_of(index)) is None:
            return None
        found += [None] if index is None else coordinates or ()
    return found


class _Joiner:
    """Runs each expert on all positions of the mask, in the order that they have in ``chosen``."""

    def __init__(self, builder: Builder, mask: Mask, takes: Keeps):
        self._builder, self._chosen, self._takes = builder, mask.chosen, takes
        self._axes = sorted(mask.axes)
        self._shape = [size if axis in mask.axes else 1 for axis, size in enumerate(shape_of(mask.chosen))]
        self._count = sizes.product(self._shape)
        self._positions: dict[int, Node] = {}

    def sum_of(self, turns: list[_Turn]) -> Node:
        builder, parts = self._builder, list(map(self._on_all_rows, turns))
        experts = [turn.mask.expert or 0 for turn in turns]
        # The two ends of the table stand for all values that no turn asks for.
        table = torch.full([max(experts) + 3], len(turns))
        table[torch.tensor(experts) + 1] = torch.arange(len(turns))
        chosen = builder.call(aten.clamp.default, flattened(builder, self._chosen), -1, max(experts) + 1)
        entries = builder.call(aten.add.Scalar, chosen, 1)
        numbers = builder.call(aten.index_select.default, builder.constant(table), 0, entries)
        numbers = builder.reshape(numbers, shape_of(self._chosen))
        rows = picked(builder, parts, numbers, numbered(builder, self._shape), has_zeros=True)
        others = [axis for axis in range(len(self._shape)) if axis not in turns[0].axes]
        return builder.call(aten.sum.dim_IntList, rows, others) if others else rows

    def _on_all_rows(self, turn: _Turn) -> Node:
        def may_rebuild(x: Node) -> bool:
            call = source_of(x) if is_getitem(x) else x
            return not _is_lookup(x) and dtype_of(x).is_floating_point and self._takes(call)

        rows = OtherRows(self._builder, self._count, may_rebuild, lambda x, axis: self._read(turn, x, axis))
        return rows.of(turn.values)

    def _read(self, turn: _Turn, lookup: Node, axis: int) -> Node:
        """Return a lookup by the turn's coordinates, at those of all positions."""
        found = _coordinates_in(lookup) if _is_lookup(lookup) else None
        given = {dim: each for dim, each in enumerate(found or ()) if each}
        if list(given) != list(range(axis, axis + len(given))) or not given:
            raise _NotByRows
        x, extents = source_of(lookup), [self._shape[each.axis] for each in given.values()]
        held = shape_of(x)[axis : axis + len(given)]
        if any(each.mask != turn.mask for each in given.values()) or not sizes.same_shape(extents, held):
            raise _NotByRows
        if [each.axis for each in given.values()] == self._axes:
            shape = shape_of(lookup)
            return self._builder.reshape(x, [*shape[:axis], self._count, *shape[axis + 1 :]])
        indices = [*[None] * axis, *(self._positions_along(each.axis) for each in given.values())]
        return self._builder.call(aten.index.Tensor, x, indices)

    def _positions_along(self, axis: int) -> Node:
        if axis not in self._positions:
            builder = self._builder
            line = numbered(builder, [size if at == axis else 1 for at, size in enumerate(self._shape)])
            self._positions[axis] = flattened(builder, builder.expand(line, self._shape))
        return self._positions[axis]


def _is_lookup(node: Node) -> bool:
    return name_of(node) in ("index", "index_select")


def _readers_of(x: Node) -> list[Node]:
    return [user for user in x.users if not effects.is_metadata_check(user)]


def _erase_what_is_unread(editor: Editor, graph: Graph) -> None:
    """Erase the old loops, with the assertions on their sizes, which would keep each selection alive."""
    read: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in read or not (effects.is_pure(node) or name_of(node) in _ASSERTIONS):
            read.update([node, *node.all_input_nodes])
    stale: dict[Node, None] = {}
    for node in (node for node in graph.nodes if node.op == "call_function" and node not in read):
        if effects.binds_a_symbol(node) or any(x in stale for x in node.all_input_nodes):
            stale[node] = None
    erase_unused(editor, stale, lambda node: node in stale or effects.is_pure(node))
