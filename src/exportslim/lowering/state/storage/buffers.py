"""A buffer of a functional method, and storing it in another form."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from exportslim.driver.manager import PassManager
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import (
    Use,
    is_tensor,
    name_of,
    operands_of,
    output_node,
    placeholders,
    returned,
    shape_of,
    source_of,
)
from exportslim.ops import effects
from exportslim.ops.families import STRICT_VIEWS, UPDATES, is_reshape


@dataclass(frozen=True)
class Buffer:
    """``results`` has the place of its new value among the method's results, if it has one."""

    name: str
    node: Node
    results: list[int]

    @property
    def versions(self) -> list[Node]:
        """The buffer and its updates, in order."""
        found = [self.node]
        for version in found:
            found += [user for user in version.users if _updates(user, version)]
        return sorted(found)

    def readers(self, version: Node) -> list[Node]:
        return [user for user in version.users if user.op != "output" and not _updates(user, version)]

    @property
    def is_returned(self) -> bool:
        """Whether a version is a result that the caller gets."""
        versions = self.versions
        return any(
            x in versions and index not in self.results for index, x in enumerate(returned(self.node.graph))
        )


def buffers_of(
    program: ExportedProgram, names: Collection[str], graph: Graph | None = None
) -> Iterator[Buffer]:
    """``graph`` may be an editor's copy of the program's."""
    signature = program.graph_signature
    for node in placeholders(graph or program.graph):
        if (name := signature.inputs_to_buffers.get(node.name)) in names:
            results = [index for index, spec in enumerate(signature.output_specs) if spec.target == name]
            yield Buffer(name, node, results)


def _updates(node: Node, old: Node) -> bool:
    return name_of(node) in UPDATES and [x is old for _, x in operands_of(node)][:2] == [True, False]


class Form(Protocol):
    """Another way to store a buffer."""

    def of_tensor(self, tensor: torch.Tensor) -> torch.Tensor: ...

    def of_node(self, builder: Builder, x: Node) -> Node: ...

    def back(self, builder: Builder, stored: Node) -> Node: ...

    def updated(self, builder: Builder, update: Node, stored: Node) -> Node:
        """Return the stored form after an update that was written for the original."""


def with_forms(
    manager: PassManager,
    methods: Mapping[str, ExportedProgram],
    choose: Callable[[list[Buffer]], Form | None],
) -> dict[str, ExportedProgram]:
    """Store each written buffer in the form that ``choose`` gives for its uses in all the methods."""
    uses: dict[str, list[Buffer]] = {}
    for buffer in (each for program in methods.values() for each in buffers_of(program, manager.written)):
        uses.setdefault(buffer.name, []).append(buffer)
    forms = {name: form for name, each in uses.items() if _is_one_buffer(each) and (form := choose(each))}
    changed = dict(methods)
    for method, program in methods.items():
        if any(buffers_of(program, forms)):
            editor = manager.editor(program)
            for buffer in list(buffers_of(program, forms, editor.module.graph)):
                _store_as(editor, buffer, forms[buffer.name])
            changed[method] = editor.finish_program()
    return changed


def _is_one_buffer(uses: list[Buffer]) -> bool:
    return all(not each.is_returned and shape_of(each.node) == shape_of(uses[0].node) for each in uses)


def _store_as(editor: Editor, buffer: Buffer, form: Form) -> None:
    assert editor.signature
    output, versions = output_node(buffer.node.graph), buffer.versions
    readers = {old: buffer.readers(old) for old in versions}
    first = form.of_tensor(editor.signature.first_value(buffer.node)).clone(
        memory_format=torch.contiguous_format
    )
    editor.signature.reset_buffer(buffer.node, first)
    editor.set_value(buffer.node, editor.blank(first, first.shape))
    new = {buffer.node: buffer.node}
    for old in versions:
        if old is not buffer.node:
            new[old] = form.updated(Builder(editor, old), old, new[source_of(old)])
        for reader in readers[old]:
            reader.replace_input_with(old, form.back(Builder(editor, reader), new[old]))
            _read_any_strides(editor, reader)
    for use in (Use(output, (0, index)) for index in buffer.results):
        use.assign(new.get(use.value) or form.of_node(Builder(editor, output, use.value), use.value))
    for update in reversed(versions[1:]):
        editor.erase(update)


def _read_any_strides(editor: Editor, node: Node) -> None:
    """Bring the fake values of a reader and its views up to date. A ``view`` may now have to copy."""
    if name_of(node) in STRICT_VIEWS and is_reshape(node):
        shape = [Builder(editor, node).size(size) for size in shape_of(node)]
        node.target, node.args = torch.ops.aten.reshape.default, (source_of(node), shape)
    if (
        is_tensor(node)
        and effects.may_alias(node)
        and effects.is_pure(node)
        and not effects.binds_a_symbol(node)
    ):
        editor.refresh(node)
        for user in list(node.users):
            _read_any_strides(editor, user)
