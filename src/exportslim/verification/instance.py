"""A program as a module with graphs and state of its own, so that running it disturbs nothing."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from exportslim.graph.control_flow import bodies_of
from exportslim.graph.copying import copy_module
from exportslim.graph.journal import label_of, source_line_of

_BODY_NAMES = {"cond": ("the true branch", "the false branch"), "while_loop": ("the test", "the body")}


class Instance:
    """``start`` holds the program's own tensors, which are only read, and ``state`` the module's copies."""

    def __init__(self, program: ExportedProgram):
        stored = {**program.state_dict, **program.constants}
        targets = [spec.target for spec in program.graph_signature.input_specs if spec.target in stored]
        copies = private_copies({name: stored[name] for name in targets})
        self.start = {name: stored[name] for name in copies if isinstance(stored[name], torch.Tensor)}
        self.state = {name: copies[name] for name in self.start}
        self.module: Any = program.module()
        for name, value in copies.items():
            self._install(name, value)
        for name, child in list(self.module.named_children()):
            if isinstance(child, GraphModule):
                setattr(self.module, name, copy_module(child))
        self._unreached: dict[GraphModule, str] = {}
        self._watch(self.module)

    @property
    def unreached(self) -> list[str]:
        """The bodies of control flow that no call has run so far."""
        return list(self._unreached.values())

    def _install(self, name: str, value: Any) -> None:
        path, _, field = name.rpartition(".")
        owner = self.module.get_submodule(path)
        if isinstance(getattr(owner, field, None), torch.nn.Parameter):
            value = torch.nn.Parameter(value, requires_grad=False)
        setattr(owner, field, value)

    def _watch(self, module: GraphModule) -> None:
        for node in module.graph.nodes:
            for position, body in enumerate(bodies_of(node)):
                self._unreached[body] = _describe(node, position)
                body.register_forward_pre_hook(self._reached)
                self._watch(body)

    def _reached(self, body: GraphModule, _: object) -> None:
        self._unreached.pop(body, None)


def private_copies(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """Copies with the same strides, that share memory with each other as the originals do."""
    return copy.deepcopy({k: v.detach() if isinstance(v, torch.Tensor) else v for k, v in values.items()})


def _describe(call: Node, position: int) -> str:
    names = _BODY_NAMES.get(label_of(call), ())
    body = names[position] if position < len(names) else f"body {position}"
    source = source_line_of(call)
    return f"{body} of {call.name}" + (f" ({source})" if source else "")
