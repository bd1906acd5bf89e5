"""One program in an isolated execution, with hooks on its operators and a note of the bodies that ran."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from exportslim.graph import private
from exportslim.graph.journal import label_of, source_line_of
from exportslim.verification.execution import Execution, Results, graphs_called_by, stored_in
from exportslim.verification.trees import leaves_of

# A hook is called after an operator, with its result and its operands.
Hook: TypeAlias = Callable[[Any, list[Any]], None]
# A guard takes a call's flat arguments, and raises if the program does not accept them.
Guard: TypeAlias = Callable[..., Any]

_BODY_NAMES = {"cond": ("the true branch", "the false branch"), "while_loop": ("the test", "the body")}


class Instance(Execution):
    """``start`` holds the program's own tensors, which are only read, and ``tensors`` those that run."""

    def __init__(self, program: ExportedProgram, guard: Guard | None = None):
        super().__init__({"forward": program}, is_isolated=True)
        self.program, self._guard = program, guard
        self.start, self.tensors = plain_tensors(stored_in(program)), plain_tensors(self._stored["forward"])
        self._unreached = dict(_described_bodies(program.graph))
        self._hooks: list[Callable[[Node], Hook | None]] = []

    @property
    def unreached(self) -> list[str]:
        """The bodies of control flow that no call has run so far."""
        return list(self._unreached.values())

    def add_hooks(self, hook_for: Callable[[Node], Hook | None]) -> None:
        """Have each operator followed by its hook, which runs before any that was added earlier."""
        self._hooks.insert(0, functools.cache(hook_for))

    def __call__(self, *arguments: Any) -> Results:
        if self._guard:
            self._guard(*arguments)
        return self.run("forward", arguments, self._watch)

    def _watch(self, node: Node, args: tuple, kwargs: dict[str, Any], run: Callable[..., Any]) -> Any:
        self._unreached.pop(node.graph, None)
        result = run(args, kwargs)
        if node.op == "call_function" and "val" in node.meta:
            for hook in filter(None, (hook_for(node) for hook_for in self._hooks)):
                hook(result, leaves_of((args, kwargs)))
        return result


def guard_of(program: ExportedProgram) -> Guard | None:
    """Return the check of inputs that the program's module makes. torch makes none without example inputs."""
    module = program.module()
    calls = filter(private.is_guard_call, module.graph.nodes)
    return next((module.get_submodule(str(node.target)) for node in calls), None)


def plain_tensors(values: Mapping[Any, Any]) -> dict[str, torch.Tensor]:
    """Return the tensors among the values. A subclass, such as a quantized weight, counts as its parts."""
    found: dict[str, torch.Tensor] = {}
    for name, value in values.items():
        if hasattr(value, "__tensor_flatten__"):
            fields, _ = value.__tensor_flatten__()
            found |= plain_tensors({f"{name}.{field}": getattr(value, field) for field in fields})
        elif isinstance(value, torch.Tensor):
            found[name] = value
    return found


def _described_bodies(graph: Graph) -> Iterator[tuple[Graph, str]]:
    for call in graph.nodes:
        for position, body in enumerate(graphs_called_by(call)):
            names, source = _BODY_NAMES.get(label_of(call), ()), source_line_of(call)
            name = names[position] if position < len(names) else f"body {position}"
            yield body.graph, f"{name} of {call.name}" + (f" ({source})" if source else "")
            yield from _described_bodies(body.graph)
