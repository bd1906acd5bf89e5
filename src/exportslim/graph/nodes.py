"""Reading a node: its operator by one name in every dialect, its arguments, its value."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.fx import Node, map_arg

from exportslim.graph import private, sizes
from exportslim.graph.sizes import Size

# An argument by schema name or by position, and the index in it if it is a list.
Slot: TypeAlias = tuple[str | int, int | None]

_ALIASES = {
    "dim_order_ops::_clone_dim_order": "clone",
    "dim_order_ops::_to_dim_order_copy": "_to_copy",
}


class _Callee(NamedTuple):
    target: object  # held, so that its id stays its own
    operator: Any | None
    name: str
    parameters: tuple[tuple[str, Any, bool], ...]  # name, default, and whether it is keyword-only
    is_higher_order: bool


# By id, since passes ask all the time and torch's operators hash in Python.
_CALLEES: dict[int, _Callee] = {}


def _callee(target: object) -> _Callee:
    if (known := _CALLEES.get(id(target))) is None:
        op, name, parameters = private.aten_operator(target), "", []
        if op is not None:
            schema = private.schema_of(op)
            name = schema.name.removesuffix("_copy") if torch.Tag.view_copy in op.tags else schema.name
            parameters = [(a.name, a.default_value, a.kwarg_only) for a in schema.arguments]
        name = _ALIASES.get(name, name.removeprefix("aten::"))
        known = _Callee(target, op, name, tuple(parameters), private.is_higher_order(target))
        _CALLEES[id(target)] = known
    return known


def operator_of(node: Node) -> Any | None:
    return _callee(node.target).operator if node.op == "call_function" else None


def name_of(node: Node) -> str:
    """Return the operator's name in any overload and dialect, such as ``permute``.

    It is ``namespace::name`` outside ATen, and empty for a node that calls no operator.
    """
    return _callee(node.target).name if node.op == "call_function" else ""


def name_of_target(target: object) -> str:
    return _callee(target).name


def is_higher_order(node: Node) -> bool:
    return node.op == "call_function" and _callee(node.target).is_higher_order


def is_getitem(node: Node) -> bool:
    return node.op == "call_function" and node.target is operator.getitem


def arguments(node: Node) -> dict[str, Any]:
    """Return every argument of an operator under its schema name, defaults included."""
    given = node.args
    return {
        name: given[position] if position < len(given) else node.kwargs.get(name, default)
        for position, (name, default, _) in enumerate(_callee(node.target).parameters)
    }


def call_with(node: Node, changes: Mapping[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """Return the node's args and kwargs with some changed. Backends read by position, so positions stay."""
    values = arguments(node) | dict(changes)
    parameters = _callee(node.target).parameters
    named = [name for name, _, _ in parameters if name in changes or name in node.kwargs]
    positional = [name for name, _, keyword_only in parameters if not keyword_only]
    count = max([len(node.args)] + [positional.index(name) + 1 for name in named if name in positional])
    args = tuple(values[name] for name in positional[:count])
    return args, {name: values[name] for name in named if name not in positional}


def source_of(node: Node) -> Node:
    """Return the first operand."""
    first = node.args[0]
    assert isinstance(first, Node)
    return first


def value_of(argument: Any) -> Any:
    """Return a node's fake value, or a literal as it is."""
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def is_tensor(argument: object) -> bool:
    return isinstance(argument, Node) and isinstance(argument.meta.get("val"), torch.Tensor)


def shape_of(node: Node) -> list[Size]:
    return [sizes.simplified(size) for size in node.meta["val"].shape]


def rank_of(node: Node) -> int:
    return node.meta["val"].dim()


def dtype_of(node: Node) -> torch.dtype:
    return node.meta["val"].dtype


def tensors_of(node: Node) -> list[torch.Tensor]:
    """Return the fake tensors that a node produces."""
    value = node.meta.get("val")
    return [v for v in (value if isinstance(value, list | tuple) else [value]) if isinstance(v, torch.Tensor)]


def bytes_of(node: Node) -> int:
    return sum(map(sizes.hinted_bytes, tensors_of(node)))


def index_of(getitem: Node) -> int:
    index = getitem.args[1]
    assert isinstance(index, int)
    return index


def results_of(node: Node) -> dict[int, Node]:
    """Return the nodes that stand for each used result: the node itself, or its ``getitem``s."""
    if isinstance(node.meta.get("val"), list | tuple):
        return {index_of(user): user for user in node.users if is_getitem(user)}
    return {0: node}


@dataclass(frozen=True)
class Use:
    """One place where a node reads another."""

    user: Node
    slot: Slot

    def _holder(self) -> tuple[int | str, Any]:
        where = self.slot[0]
        if isinstance(where, str) and where not in self.user.kwargs:
            where = [name for name, _, _ in _callee(self.user.target).parameters].index(where)
        return where, self.user.args[where] if isinstance(where, int) else self.user.kwargs[where]

    @property
    def value(self) -> Any:
        _, held = self._holder()
        return held if self.slot[1] is None else held[self.slot[1]]

    def assign(self, value: Any) -> None:
        where, held = self._holder()
        if (index := self.slot[1]) is not None:
            items = [*held[:index], value, *held[index + 1 :]]
            value = tuple(items) if isinstance(held, tuple) else items
        if isinstance(where, int):
            self.user.update_arg(where, value)
        else:
            self.user.update_kwarg(where, value)


def operands_of(node: Node) -> Iterator[tuple[Use, Node]]:
    """Yield each tensor that the node reads, once for every place that names it."""
    holders: Mapping[Any, Any] = (
        arguments(node) if operator_of(node) else {**dict(enumerate(node.args)), **node.kwargs}
    )
    for where, held in holders.items():
        if isinstance(held, list | tuple):
            yield from ((Use(node, (where, i)), item) for i, item in enumerate(held) if is_tensor(item))
        elif is_tensor(held):
            yield Use(node, (where, None)), held


def substitute(old: Node, new: Any, users: Iterable[Node] | None = None) -> None:
    """Make a node's users, or some of them, read another node or a plain number in its place."""
    for user in list(old.users if users is None else users):
        if user is not new:
            user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda x: new if x is old else x)


def output_node(graph: torch.fx.Graph) -> Node:
    return graph.find_nodes(op="output")[0]


def returned(graph: torch.fx.Graph) -> list[Any]:
    """Return what a graph returns, as a list also where it returns one bare value."""
    held = output_node(graph).args[0]
    return list(held) if isinstance(held, list | tuple) else [held]


def placeholders(graph: torch.fx.Graph) -> list[Node]:
    return list(graph.find_nodes(op="placeholder"))


def attribute_of(node: Node) -> Any:
    """Return what a ``get_attr`` node fetches."""
    return operator.attrgetter(str(node.target))(node.graph.owning_module)
