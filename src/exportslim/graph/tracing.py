"""Inlining a Python function of tensors, such as a decomposition, as nodes."""

import contextlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from exportslim.graph import private, sizes
from exportslim.graph.builder import Builder, provenance_of
from exportslim.graph.control_flow import flow_of, flows_in
from exportslim.graph.copying import attach, copy_module
from exportslim.graph.dialect import Dialect
from exportslim.graph.nodes import (
    attribute_of,
    dtype_of,
    is_tensor,
    name_of,
    operator_of,
    output_node,
    placeholders,
    source_of,
    tensors_of,
    value_of,
)

aten = torch.ops.aten

_LIFTS = (aten.lift_fresh.default, aten.lift_fresh_copy.default)


class Tracer:
    """Traces each function once for each signature, since models repeat their layers."""

    def __init__(self, decompositions: Mapping[Any, Callable[..., Any]] | None = None):
        self._decompositions = dict(decompositions or {})
        self._traces: dict[Hashable, GraphModule | None] = {}

    def inline(self, builder: Builder, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Emit ``function(*args, **kwargs)``, whose arguments may hold nodes, and return its result as nodes.

        Returns None, with nothing emitted, if the function returns ``NotImplemented``, or if its path
        depends on a dynamic size or on data.
        """
        operands: dict[Node, int] = {}
        literals = repr(map_arg((args, kwargs), lambda x: f"%{operands.setdefault(x, len(operands))}"))
        callees = tuple(filter(callable, args))  # Two functions may look alike in text.
        key = function, callees, literals, tuple(_signature(value_of(x)) for x in operands)
        if key not in self._traces:

            def call(*values: Any) -> Any:
                given, named = map_arg((args, kwargs), lambda x: values[operands[x]])
                if (result := function(*map(_mutable, given), **named)) is NotImplemented:
                    raise _Declined
                return list(result) if isinstance(result, tuple) else result  # a named tuple would be a node

            self._traces[key] = self._trace(builder, call, list(operands))
        trace = self._traces[key]
        if trace is not None and flows_in(trace):
            del self._traces[key]  # a loop's fake results are copied as they are, and no two may share them
        return None if trace is None else _replay(builder, trace, list(operands))

    def _trace(self, builder: Builder, call: Callable[..., Any], operands: list[Node]) -> GraphModule | None:
        editor = builder.editor
        # Fresh tensors, since a trace tells its inputs apart by identity.
        values = [
            editor.blank(value, value.shape) if isinstance(value := value_of(x), torch.Tensor) else value
            for x in operands
        ]
        with (
            contextlib.suppress(_Declined, *private.SIZE_ERRORS),
            private.faking_without_guards(editor.fake_mode),
        ):
            trace = make_fx(call, self._decompositions)(*values)
            if any(map(_writes, trace.graph.nodes)):
                trace = make_fx(torch.func.functionalize(trace), self._decompositions)(*values)
            trace.graph.eliminate_dead_code()
            return None if _reads_data(trace, values) else trace
        return None


class _Declined(Exception):
    """Ends the trace of a function that returned ``NotImplemented``."""


def _mutable(argument: Any) -> Any:
    """Return a list or a dictionary that FX has frozen as a plain one, since some functions edit theirs."""
    return next((kind(argument) for kind in (list, dict) if isinstance(argument, kind)), argument)


def _reads_data(trace: GraphModule, inputs: list[Any]) -> bool:
    """Whether a size in the trace comes from data. All calls that share the trace would share it."""
    known = set(free_unbacked_symbols(inputs))
    values = (node.meta.get("val") for node in trace.graph.nodes if node.op == "call_function")
    return any(not known.issuperset(free_unbacked_symbols(value)) for value in values if value is not None)


def _writes(node: Node) -> bool:
    return bool(operator := operator_of(node)) and private.schema_of(operator).is_mutable


def _signature(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.dtype, tuple(map(sizes.key, value.shape))
    return sizes.key(value)


def _replay(builder: Builder, trace: GraphModule, operands: list[Node]) -> Any:
    made: dict[Node, Any] = dict(zip(placeholders(trace.graph), operands, strict=True))
    for node in trace.graph.nodes:
        if node.op == "get_attr" and isinstance(attribute_of(node), torch.Tensor):
            made[node] = builder.constant(attribute_of(node))
        elif node.op == "get_attr" or flow_of(node):
            made[node] = _copy_control_flow(builder, node, made)
        elif node.target in _LIFTS:
            made[node] = made[source_of(node)]
        elif node.op == "call_function":
            args, kwargs = map_arg((node.args, node.kwargs), made.__getitem__)
            # The trace saw contiguous operands, and a reshape is legal for any.
            is_view = name_of(node) in ("view", "_unsafe_view") and not isinstance(args[1], torch.dtype)
            target = aten.reshape.default if is_view else node.target
            is_edge = builder.editor.dialect is Dialect.EDGE and operator_of(node) and tensors_of(node)
            made[node] = (
                _call_in_edge(builder, target, node, args, kwargs)
                if is_edge
                else builder.call(target, *args, **kwargs)
            )
    return map_arg(output_node(trace.graph).args[0], made.__getitem__)


def _call_in_edge(builder: Builder, target: Any, traced: Node, args: Any, kwargs: Any) -> Node:
    """Emit a call as ``to_edge`` would: with copies for views, and tensors for some numbers."""
    if name_of(traced) in ("clone", "detach", "alias"):
        return builder.clone(args[0])
    if name_of(traced) == "_to_copy":
        return builder.cast(args[0], dtype_of(traced))
    schema = private.schema_of(target)
    if target.is_view and target is not aten.reshape.default:
        target = getattr(getattr(aten, f"{name_of(traced)}_copy"), schema.overload_name or "default")
    tensor: Any = next((value_of(x) for x in args if is_tensor(x)), None)

    def as_operand(given: Any, parameter: torch.Argument) -> Any:
        if is_tensor(given) or given is None or not isinstance(parameter.type, torch.TensorType):
            return given
        dtype = torch.result_type(tensor, 1.0 if isinstance(value_of(given), float | torch.SymFloat) else 1)
        if isinstance(given, int | float):
            return builder.constant(
                torch.tensor(given).to(dtype) if isinstance(given, int) else torch.tensor(given, dtype=dtype)
            )
        return builder.call(aten.scalar_tensor.default, given, dtype=dtype)

    return builder.call(target, *map(as_operand, args, schema.arguments), **kwargs)


def _copy_control_flow(builder: Builder, node: Node, made: Mapping[Node, Any]) -> Node:
    """Copy a loop's call, or the node that fetches one of its bodies."""
    copied, owner = builder.copy(node, made), builder.before.graph.owning_module
    assert isinstance(owner, GraphModule)
    copied.meta.update(provenance_of(builder.origin))
    if node.op == "get_attr":
        body = copy_module(attribute_of(node))
        for inner in body.graph.nodes:
            inner.meta.update(provenance_of(builder.origin) if inner.op == "call_function" else {})
        copied.target = attach(owner, str(node.target), body)
    else:
        builder.editor.adopt_bodies(owner)
    return copied
