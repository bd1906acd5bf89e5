"""Updating part of a written buffer or input in place, so that a step does not copy a whole cache twice.

    new = index_put(cache, indices, values); copy_(cache, new)   ->   index_put_(cache, [index], rows)

ExecuTorch's own pass takes every ``index_put`` or none. It overlooks views of what it overwrites, and that
the in-place kernel takes far less than the functional one: one vector of indices that are not negative,
values of the full shape, the default dim order and no accumulation.
"""

from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from exportslim.analysis.state import counts_from_the_start
from exportslim.graph import sizes
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import (
    arguments,
    dtype_of,
    name_of,
    operands_of,
    rank_of,
    shape_of,
    source_of,
    value_of,
)

aten = torch.ops.aten

_UPDATES = ("index_put", "slice_scatter", "select_scatter")


def update_state_in_place(module: GraphModule) -> PassResult:
    """A pass for ``ExecutorchBackendConfig.passes``, which see the copies that write state back."""
    if not any(name_of(source) in _UPDATES for _, source in _write_backs(module)):
        return PassResult(module, False)
    editor = Editor(module)
    order = {node: position for position, node in enumerate(editor.module.graph.nodes)}
    chains = [(copy, _updates_behind(copy, order)) for copy, _ in _write_backs(editor.module)]
    rewriter = _Rewriter(editor)
    for copy, updates in chains:
        if updates:
            editor.replace(copy, updates[-1])
            editor.erase(copy)
    for update in sorted((update for _, updates in chains for update in updates), key=order.__getitem__):
        rewriter.rewrite(update)
    return PassResult(editor.finish_module(), True)


def _write_backs(module: GraphModule) -> list[tuple[Node, Node]]:
    copies = module.graph.find_nodes(op="call_function", target=aten.copy_.default)
    return [(copy, arguments(copy)["src"]) for copy in copies]


def _updates_behind(write_back: Node, order: dict[Node, int]) -> list[Node]:
    """Return the updates that lead from the old state to the new, or none unless all can be in place."""
    state, value = source_of(write_back), arguments(write_back)["src"]
    if any(user.op == "output" for user in value.users):
        return []  # the caller's result would change with the next call
    updates: list[Node] = []
    while value is not state:
        if not _kernel_takes(value) or not _is_last_reader(value, order, write_back):
            return []
        updates.insert(0, value)
        value = source_of(value)
    return updates


def _kernel_takes(update: Node) -> bool:
    if name_of(update) not in _UPDATES:
        return False
    old, values = source_of(update), _values_of(update)
    if dtype_of(values) != dtype_of(old) or not all(value_of(x).is_contiguous() for x in (old, values)):
        return False
    if sizes.is_empty(shape_of(old)):
        return False
    if name_of(update) != "index_put":
        return True
    indices = [index for index in arguments(update)["indices"] if index is not None]
    is_one_index = len(indices) == 1 and dtype_of(indices[0]) in (torch.int32, torch.int64)
    return is_one_index and not arguments(update)["accumulate"]


def _is_last_reader(update: Node, order: dict[Node, int], write_back: Node) -> bool:
    """Whether nothing needs the old value once the update has begun, the update's other operands included."""
    old = source_of(update)
    aliases = set(_with_views(old))
    if sum(operand in aliases for _, operand in operands_of(update)) > 1:
        return False
    readers = {user for alias in aliases for user in alias.users} - {update, write_back}
    return all(order[reader] < order[update] for reader in readers)


def _with_views(node: Node) -> Iterator[Node]:
    """Yield the node and the reshapes of it, which the runtime gives the same memory."""
    yield node
    for user in node.users:
        if name_of(user) == "view":
            yield from _with_views(user)


def _values_of(update: Node) -> Node:
    return arguments(update)["values" if name_of(update) == "index_put" else "src"]


class _Rewriter:
    def __init__(self, editor: Editor):
        self._editor = editor
        self._vectors: dict[tuple, Node] = {}  # every layer of a decoder writes at the same positions

    def rewrite(self, update: Node) -> None:
        build, old = Builder(self._editor, update), source_of(update)
        axis, index = self._positions(build, update)
        before, after = shape_of(old)[:axis], shape_of(old)[axis + 1 :]
        rows = _broadcast(build, _values_of(update), [*before, *shape_of(index), *after])
        may_wrap = name_of(update) == "index_put" and not counts_from_the_start(update)
        vector = self._as_vector(build, index, shape_of(old)[axis], may_wrap)
        rows = build.reshape(rows, [*before, *shape_of(vector), *after])
        write = build.call(aten.index_put_.default, old, [*[None] * axis, vector], rows)
        # ExecuTorch 1.4 plans other memory for the result, where a view of it would look. So readers take the
        # state itself, and the write is ATen's own operator, which is not removed for having no reader.
        write.target = aten.index_put_.default
        self._editor.replace(update, old)
        self._editor.erase(update)

    def _positions(self, build: Builder, update: Node) -> tuple[int, Node]:
        """Return the axis that the update writes along, and its positions there as a tensor of any rank."""
        given, old = arguments(update), source_of(update)
        if name_of(update) == "index_put":
            return next((axis, index) for axis, index in enumerate(given["indices"]) if index is not None)
        axis = given["dim"] % rank_of(old)
        every = build.call(aten.arange.start_step, 0, shape_of(old)[axis], 1, dtype=torch.int64)
        if name_of(update) == "select_scatter":
            return axis, build.call(aten.select.int, every, 0, given["index"])
        return axis, build.call(aten.slice.Tensor, every, 0, given["start"], given["end"], given["step"])

    def _as_vector(self, build: Builder, index: Node, extent: sizes.Size, may_wrap: bool) -> Node:
        """Return the positions along one axis and counted from the start. One out of range stays so."""
        key = (index, sizes.key(extent))
        if key not in self._vectors:
            vector = build.reshape(index, [sizes.product(shape_of(index))])
            if may_wrap:
                is_negative = build.call(aten.lt.Scalar, vector, 0)
                wrapped = build.call(aten.add.Scalar, vector, extent)
                # ExecuTorch 1.6 would wrap a second time, so a position that is too low has to stay as it is.
                wraps = build.call(
                    aten.logical_and.default, is_negative, build.call(aten.ge.Scalar, wrapped, 0)
                )
                vector = build.call(aten.where.self, wraps, wrapped, vector)
            self._vectors[key] = vector
        return self._vectors[key]


def _broadcast(build: Builder, values: Node, shape: sizes.Shape) -> Node:
    """Return the values in a full shape. Assignment also lets them have extra leading axes of length one."""
    padded = ([1] * len(shape) + shape_of(values))[rank_of(values) :]
    return build.expand(build.reshape(values, padded), shape)
