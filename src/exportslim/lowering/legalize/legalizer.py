"""Choosing and applying a rule for each call, until all are kept by the backend or have a kernel.

A call takes the first of these that does not decline it:

1. a rule on real and imaginary parts, if it touches a complex tensor;
2. zeros, if its result has no elements;
3. our own rule for the operator;
4. torch's decomposition to Core ATen;
5. the repair for a limit of its kernel;
6. any other decomposition of torch's, but only if all that comes of it is legal.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node, map_arg

from exportslim.graph import private, sizes
from exportslim.graph.builder import Builder
from exportslim.graph.dialect import Dialect
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import (
    arguments,
    dtype_of,
    is_getitem,
    is_tensor,
    name_of,
    operator_of,
    results_of,
    shape_of,
    source_of,
    tensors_of,
    value_of,
)
from exportslim.graph.tracing import Tracer
from exportslim.lowering.kernels import Kernels, is_complex, needs_kernel
from exportslim.lowering.kernels.limits import limits_on, repair_of
from exportslim.lowering.legalize.rules import memory
from exportslim.lowering.legalize.rules.complex_numbers import Complex, joined
from exportslim.lowering.legalize.rules.registry import (
    COMPLEX_RULES,
    LOOP_RULES,
    PREFERRED,
    RULES,
    Rule,
)
from exportslim.lowering.private import torch_decomposition
from exportslim.ops import effects

aten = torch.ops.aten

Keeps = Callable[[Node], bool]

# The runtime drops assertions, and these would keep alive a tensor that it cannot compute.
_CHECKS = ("_assert_tensor_metadata", "_linalg_check_errors")
# Their rules only move elements and call other operators, so they hold for complex tensors too.
_FOR_ANY_DTYPE = ("stft", "istft", "pad", "_pad_circular", "reflection_pad", "replication_pad")
_WHILE_TRACING: dict[Any, Rule] = {
    aten.as_strided.default: memory.traced_as_strided,
    aten._linalg_check_errors.default: lambda *args, **kwargs: None,
}


@dataclass(frozen=True)
class _Attempt:
    rule: Rule
    args: tuple
    kwargs: dict[str, Any] = field(default_factory=dict)
    must_be_legal: bool = False


class Legalizer:
    def __init__(self, editor: Editor, keeps: Keeps, kernels: Kernels):
        self._editor, self._keeps, self._kernels = editor, keeps, kernels
        self._tracer = Tracer(_WHILE_TRACING)
        self.changed = False
        self._parts: dict[Node, Complex] = {}

    def legalize_all(self) -> None:
        """Legalize the top level of the program."""
        graph = self._editor.module.graph
        for node in [node for node in graph.nodes if name_of(node) in _CHECKS]:
            self._editor.erase(node)
        # Before anything else, since it goes by the strides that eager had.
        readers = [(node, memory.explicit_form(node)) for node in graph.nodes if memory.reads_addresses(node)]
        for node, form in reversed(readers):
            if form:
                self._apply(node, _Attempt(*form), None)
        for node in list(graph.nodes):
            if node not in self._editor.erased:
                self._legalize(node, frozenset())
        self._erase_unused(list(graph.nodes))

    def expand_loops(self) -> None:
        """Rewrite the calls that need a loop, at any depth. What that makes is legalized later."""
        seen: set[Node] = set()
        while calls := [node for node in self._editor.nodes() if loop_rule_of(node) and node not in seen]:
            seen.update(calls)  # a composite operator may give more
            for node in calls:
                if (rule := loop_rule_of(node)) and not self._keeps(node) and self._kernels.problem(node):
                    self.rewrite([node], rule)

    def rewrite(self, nodes: Iterable[Node], rule: Rule) -> None:
        """Apply one rule to calls, and leave what it makes as it is."""
        for node in list(nodes):
            self._apply(node, _Attempt(rule, node.args, dict(node.kwargs)), None)

    def _legalize(self, node: Node, tried: frozenset[Any]) -> bool:
        """Return whether the node ends up legal. The ``tried`` rules led to it, and must not recur."""
        if node.target is aten.sym_size.int and is_join(source_of(node)):
            node.replace_input_with(source_of(node), self._parts_of(source_of(node)).real)
        if not needs_kernel(node) or is_join(node) or self._is_split(node) or _is_reshape_of_reals(node):
            return True
        self._editor.focus = node
        if not is_complex(node) and self._keeps(node):
            return True
        for attempt in self._attempts(node):
            step = (attempt.rule, node.target, tuple(tensor.dtype for tensor in _operands(node)))
            if step not in tried and (outcome := self._apply(node, attempt, tried | {step})) is not None:
                return outcome
        return self._kernels.problem(node) is None

    def _attempts(self, node: Node) -> Iterator[_Attempt]:
        operator, args, kwargs = operator_of(node), node.args, dict(node.kwargs)
        assert operator
        name = operator.name()
        if effects.written_by(node) or not (effects.is_known(node) or name in RULES):
            return
        is_edge_movement = operator is not node.target and torch.Tag.view_copy in operator.tags
        decomposition = None if is_edge_movement else _core_decomposition(operator)
        has_problem = decomposition is not None or self._kernels.problem(node) is not None
        if is_complex(node) and name in COMPLEX_RULES:
            split: Any = map_arg((args, kwargs), self._parts_of)
            yield _Attempt(joined(COMPLEX_RULES[name]), *split)
        if _has_no_elements(node):
            yield _Attempt(
                _empty_results, ([(list(map(sizes.hint, x.shape)), x.dtype) for x in tensors_of(node)],)
            )
        takes_dtype = not is_complex(node) or name_of(node).startswith(_FOR_ANY_DTYPE)
        if name in RULES and takes_dtype and (has_problem or name in PREFERRED):
            yield _Attempt(RULES[name], args, kwargs, must_be_legal=not has_problem)
        if effects.is_random(node) and not decomposition:
            return
        if decomposition and not effects.binds_a_symbol(node):
            yield _Attempt(decomposition, args, kwargs)
        for limit in limits_on(node):
            yield _Attempt(repair_of(limit, operator), (arguments(node),))
        may_go_on = has_problem and not decomposition and not effects.binds_a_symbol(node)
        if may_go_on and (beyond_core := torch_decomposition(operator)):
            yield _Attempt(beyond_core, args, kwargs, must_be_legal=True)

    def _apply(self, node: Node, attempt: _Attempt, tried: frozenset[Any] | None) -> bool | None:
        """Return whether what replaced the node is legal, or None if the rule declined.

        With ``tried`` None, the new nodes are left as the rule made them.
        """
        builder = Builder(self._editor, node)
        results = self._tracer.inline(builder, attempt.rule, *attempt.args, **attempt.kwargs)
        if results is None:
            return None
        results = results if isinstance(results, list | tuple) else [results]
        used = {index: old for index, old in results_of(node).items() if old.users}
        if not all(_can_replace(old, results[index]) for index, old in used.items()):
            self._erase_unused(builder.created)
            return None
        # A stand-in for the node's users, which follows the results as they are rewritten in turn.
        with node.graph.inserting_before(node):
            holder: Any = node.graph.call_function(_hold, tuple(results[index] for index in used))
        self._erase_unused(builder.created)
        pending = builder.created if tried is not None else []
        outcomes = [self._legalize(new, tried or frozenset()) for new in pending if self._is_alive(new)]
        results = holder.args
        self._editor.erase(holder)
        if attempt.must_be_legal and not all(outcomes):
            return None  # what it made is unused, and goes at the end
        for old, new in zip(used.values(), results, strict=True):
            self._replace(old, node, new)
        for getitem in [user for user in node.users if is_getitem(user)]:
            self._editor.erase(getitem)
        self._editor.erase(node)
        return all(outcomes)

    def _is_split(self, node: Node) -> bool:
        """Whether the call takes apart a complex tensor that no rule made, such as an input."""
        if operator_of(node) is not aten.view_as_real_copy.default:
            return False
        return not is_join(source_of(node)) and self._editor.constant(source_of(node)) is None

    def _is_alive(self, node: Node) -> bool:
        return node not in self._editor.erased

    def _replace(self, old: Node, call: Node, new: Any) -> None:
        if isinstance(new, dict):
            new = _select(self._editor.dialect, new["values"], new["mask"], old, call)
        elif dtype_of(new) != dtype_of(old):
            new = Builder(self._editor, call).cast(new, dtype_of(old))
        self._editor.replace(old, new)
        self.changed = True

    def _parts_of(self, x: Node) -> Any:
        """Return a complex tensor's real and imaginary parts, and anything else as it is."""
        if not (is_tensor(x) and dtype_of(x).is_complex):
            return x
        if x not in self._parts or not all(map(self._is_alive, self._parts[x])):
            follower = x.next
            while follower.op == "placeholder":
                follower = follower.next
            builder = Builder(self._editor, follower, self._editor.focus)
            if is_join(x):
                parts = [builder.expand(part, shape_of(x)) for part in x.args]  # type: ignore[arg-type]
            elif (stored := self._editor.constant(x)) is not None:
                parts = [builder.constant(part.resolve_neg()) for part in (stored.real, stored.imag)]
            else:
                pairs = builder.call(aten.view_as_real_copy.default, x)
                parts = [builder.call(aten.select.int, pairs, -1, index) for index in (0, 1)]
            self._parts[x] = Complex(*parts)
        return self._parts[x]

    def _erase_unused(self, nodes: list[Node]) -> None:
        for node in reversed(nodes):
            is_unused = node.op == "call_function" and not node.users and self._is_alive(node)
            if is_unused and effects.is_pure(node) and not effects.binds_a_symbol(node):
                self._editor.erase(node)


def _hold(*results: Any) -> None:
    """The target of a node that only keeps others in use."""


def is_join(node: Node) -> bool:
    """Whether the call makes a complex tensor of its two parts."""
    return operator_of(node) is aten.complex.default


def loop_rule_of(node: Node) -> Rule | None:
    return LOOP_RULES.get(operator.name()) if (operator := operator_of(node)) else None


def _operands(node: Node) -> list[torch.Tensor]:
    return [tensor for operand in node.all_input_nodes for tensor in tensors_of(operand)]


def _is_reshape_of_reals(node: Node) -> bool:
    """``reshape`` stands for a view, with a copy before it if the strides then ask for one."""
    return node.target is aten.reshape.default and not is_complex(node)


def _can_replace(old: Node, new: Any) -> bool:
    if isinstance(new, dict):
        return True
    return is_tensor(new) and list(map(sizes.hint, shape_of(new))) == list(map(sizes.hint, shape_of(old)))


def _select(dialect: Dialect, values: Node, mask: Node, old: Node, call: Node) -> Node:
    """Return the selected values, with the symbol that the original call gave their length."""
    with call.graph.inserting_before(call):
        selected = call.graph.call_function(dialect.overload_for(aten.masked_select.default), (values, mask))
    # A path leads from the call's value to the size, through the result's index if it has several.
    bindings = {symbol: path[old is not call :] for symbol, path in call.meta["unbacked_bindings"].items()}
    selected.meta = call.meta | {"val": value_of(old), "unbacked_bindings": bindings}
    return selected


# ---- results with no elements, on which many kernels crash


def _has_no_elements(node: Node) -> bool:
    results = [value_of(result) for result in results_of(node).values() if result.users]
    is_empty = all(sizes.is_static(*x.shape) and sizes.is_empty(x.shape) for x in results)
    return (
        bool(results)
        and is_empty
        and bool(node.all_input_nodes)
        and effects.is_pure(node)
        and not is_complex(node)
    )


def _empty_results(results: list[tuple[list[int], torch.dtype]]) -> list[torch.Tensor]:
    return [torch.full(shape, 0, dtype=dtype) for shape, dtype in results]


# ---- torch's decompositions to Core ATen


@functools.cache
def _core_table() -> dict[Any, Rule]:
    """ExecuTorch keeps the quantization operators of other namespaces whole."""
    table: dict[Any, Rule] = torch.export.default_decompositions().materialize()
    return {operator: rule for operator, rule in table.items() if operator.namespace == "aten"}


@functools.cache
def _core_decomposition(operator: Any) -> Rule | None:
    """Torch's table leaves out the composite operators that may return their operand, such as ``dropout``."""
    if operator in _core_table():
        return _core_table()[operator]
    is_composite = operator.namespace == "aten" and private.is_composite(operator)
    return operator.decompose if is_composite and torch.Tag.core not in operator.tags else None
