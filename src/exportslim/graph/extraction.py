"""Making a program of a part of a graph."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram, ExportGraphSignature, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Graph, GraphModule, Node

from exportslim.graph.editor import Editor
from exportslim.graph.nodes import attribute_of, placeholders
from exportslim.graph.private import tree_structure


class Extraction:
    """A graph that grows by copies of an editor's nodes, and ends as a program."""

    def __init__(self, editor: Editor):
        self._editor = editor
        self.graph = Graph()
        self.copies: dict[Node, Node] = {}
        self._weights: dict[Node, Node] = {}
        self._state: dict[Node, tuple[InputSpec, torch.Tensor]] = {}
        self._attributes: dict[str, Any] = {}

    def add_weight(self, node: Node) -> None:
        """Let a constant be state here too, under the same name. Weights go before inputs."""
        source, tensor = self._editor.outermost(node), self._editor.stored(node)
        assert self._editor.signature and tensor is not None
        if source not in self._weights:
            self._weights[source] = weight = self._placeholder(source.name, dict(source.meta))
            spec = replace(self._editor.signature.specs[source], arg=TensorArgument(weight.name))
            self._state[weight] = (spec, tensor)
        self.copies[node] = self._weights[source]

    def add_input(self, node: Node, value: torch.Tensor) -> None:
        self.copies[node] = self._placeholder(node.name, {"val": value})

    def add_copy(self, node: Node) -> Node:
        self.copies[node] = self.graph.node_copy(node, self.copies.__getitem__)
        if node.op == "get_attr":
            self._attributes[str(node.target)] = attribute_of(node)
        return self.copies[node]

    def add_call(self, value: Any, target: Any, *args: Any, **kwargs: Any) -> Node:
        node = self.graph.call_function(target, args, kwargs)
        node.meta["val"] = value
        return node

    def finish(
        self,
        results: Sequence[Node],
        ranges: Mapping[Any, Any] | None = None,
        kind: type[ExportedProgram] = ExportedProgram,
    ) -> ExportedProgram:
        self.graph.output(tuple(results))
        module = GraphModule(self._attributes, self.graph)
        given = [node for node in placeholders(self.graph) if node not in self._state]
        inputs = [spec for spec, _ in self._state.values()]
        inputs += [InputSpec(InputKind.USER_INPUT, TensorArgument(node.name), None) for node in given]
        outputs = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in results]
        call = ModuleCallSignature([], [], tree_structure((tuple(given), {})), tree_structure(tuple(results)))
        state = {str(spec.target): tensor for spec, tensor in self._state.values() if _is_in_state_dict(spec)}
        constants: dict[str, Any] = {
            str(spec.target): tensor for spec, tensor in self._state.values() if not _is_in_state_dict(spec)
        }
        return kind(
            root=module,
            graph=self.graph,
            graph_signature=ExportGraphSignature(inputs, outputs),
            state_dict=state,
            range_constraints=dict(ranges or {}),
            module_call_graph=[ModuleCallEntry("", call)],
            constants=constants,
        )

    def _placeholder(self, name: str, meta: dict[str, Any]) -> Node:
        node = self.graph.placeholder(name)
        node.target, node.meta = node.name, meta
        return node


def _is_in_state_dict(spec: InputSpec) -> bool:
    return spec.kind is InputKind.PARAMETER or bool(spec.persistent)
