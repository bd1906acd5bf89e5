"""The program that a delegate's call stands for, which ExecuTorch runs to find its shapes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.graph import private, sizes, strides
from exportslim.graph.editor import Editor
from exportslim.graph.extraction import Extraction
from exportslim.graph.nodes import (
    is_tensor,
    name_of,
    operator_of,
    placeholders,
    returned,
    shape_of,
    source_of,
    value_of,
)
from exportslim.graph.signature import is_plain
from exportslim.graph.symbols import Symbols
from exportslim.ops.families import is_reshape

aten = torch.ops.aten


class _Reference(ExportedProgram):
    """Each of ExecuTorch's passes calls it on fake tensors, and is answered without running it."""

    def module(self, *args: Any, **kwargs: Any) -> Any:
        return _Shortcut(self)

    def unlifted(self) -> torch.nn.Module:
        return super().module(check_guards=False)


class _Shortcut(torch.nn.Module):
    def __init__(self, program: _Reference):
        super().__init__()
        self._program = program

    def forward(self, *inputs: torch.Tensor) -> Any:
        graph = self._program.graph
        examples = [value_of(node) for node in placeholders(graph)[-len(inputs) :]]
        is_as_recorded = all(
            not is_plain(x) and list(map(sizes.key, x.shape)) == list(map(sizes.key, example.shape))
            for x, example in zip(inputs, examples, strict=True)
        )
        if not is_as_recorded:
            return self._program.unlifted()(*inputs)
        results = map(value_of, returned(graph))
        return tuple(inputs[0].new_empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in results)


def reference_program(editor: Editor, inputs: Sequence[Node], results: Sequence[Node]) -> ExportedProgram:
    """Return the part of the graph between these nodes as a program that owns its weights."""
    inside = _between(set(inputs), results)
    part = Extraction(editor)
    for node in inside:
        if node.op == "placeholder":
            part.add_weight(node)
    for node in inputs:
        part.add_input(node, value_of(node))
    for node in inside:
        if node.op != "placeholder":
            _copy(part, node)
    return part.finish([_in_own_memory(editor, part, result) for result in results], kind=_Reference)


def _between(inputs: set[Node], results: Sequence[Node]) -> list[Node]:
    found: set[Node] = set()
    waiting = list(results)
    while waiting:
        if (node := waiting.pop()) not in found and node not in inputs:
            found.add(node)
            sources = [source_of(node)] if is_reshape(node) else node.all_input_nodes
            waiting += [x for x in sources if not isinstance(value_of(x), sizes.SYMBOLIC)]
    return sorted(found)


def _copy(part: Extraction, node: Node) -> None:
    """Sizes are no inputs of a delegate, so each call says in another way what the backend infers."""
    if is_reshape(node):  # a view also needs strides that the call's operands may not have
        shape = [size if isinstance(size, int) else -1 for size in shape_of(node)]
        x = part.copies[source_of(node)]
        target, args = (
            (aten.reshape.default, (x, shape)) if shape.count(-1) <= 1 else (aten.alias.default, (x,))
        )
        part.copies[node] = part.add_call(value_of(node), target, *args)
        part.copies[node].meta = dict(node.meta)
        return
    for size in node.all_input_nodes:
        if size not in part.copies:
            part.copies[size] = _size(part, value_of(size), node)
    copy = part.add_copy(node)
    copy.target = operator_of(copy) or copy.target  # the edge dialect's wrapper needs its verifier


def _size(part: Extraction, size: sizes.Size, reader: Node) -> Any:
    for x in filter(is_tensor, reader.all_input_nodes):
        for dim, extent in enumerate(shape_of(x)):
            if sizes.key(extent) == sizes.key(size):
                return part.add_call(size, aten.sym_size.int, part.copies[x], dim)

    def call(target: Any, *args: Any) -> Node:
        return part.add_call(target(*map(value_of, args)), target, *args)

    return Symbols(part.graph).emit(private.expression_of(size), call)


def _in_own_memory(editor: Editor, part: Extraction, result: Node) -> Node:
    value = value_of(result)
    is_asked_for = name_of(result) == "clone" and strides.is_channels_last(value) and value.dim() == 4
    memory_format = torch.channels_last if is_asked_for else torch.contiguous_format
    with private.faking(editor.fake_mode):
        fresh = torch.empty(value.shape, dtype=value.dtype, device=value.device, memory_format=memory_format)
    return part.add_call(fresh, aten.clone.default, part.copies[result], memory_format=memory_format)
