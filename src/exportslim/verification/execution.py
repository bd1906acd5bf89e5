"""Running methods in PyTorch call after call, on a state of their own, with a look at any node."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Interpreter, Node

from exportslim.analysis.aliases import viewed_by, written_state
from exportslim.graph.control_flow import bodies_of, flow_of
from exportslim.graph.journal import label_of
from exportslim.graph.nodes import attribute_of, is_tensor, name_of, operator_of, placeholders, source_of
from exportslim.graph.origins import deep_copy
from exportslim.graph.private import storage_id
from exportslim.graph.signature import is_plain
from exportslim.ops.effects import is_known

Programs: TypeAlias = Mapping[str, ExportedProgram]
# A watcher takes a node, its arguments, and a function that runs it. It returns the node's value.
Watcher: TypeAlias = Callable[[Node, tuple, dict[str, Any], Callable[[tuple, dict[str, Any]], Any]], Any]

_DELEGATE_CALL, _LOOP_EXIT = "executorch_call_delegate", "exportslim::exit_unless"


class Results(NamedTuple):
    """The flat outputs of one call, and its flat arguments as it left them."""

    outputs: list[Any]
    arguments: list[Any]


class Execution:
    """Runs methods on copies of what they write. A delegate runs the graph that it was given.

    Args:
        modules: Copies of the programs' graphs, to run in their place.
        is_isolated: Whether to write results back in place, as a program's module does, and to copy also
            what an unknown operator might write. Otherwise each write makes a new tensor, which autograd
            can follow.

    Attributes:
        state: The tensors that any method writes, by name, as the last call left them.
    """

    def __init__(
        self, programs: Programs, modules: Mapping[str, GraphModule] | None = None, is_isolated: bool = False
    ):
        self._programs, self._is_isolated = programs, is_isolated
        self._modules = modules or {method: program.graph_module for method, program in programs.items()}
        self._delegates: dict[ExportedProgram, Execution] = {}
        self._stored: dict[str, dict[str, Any]] = {}
        self.state: dict[str, Tensor] = {}
        written = written_by_any(programs)
        for method, program in programs.items():
            stored = stored_in(program)
            at_risk = written | _exposed_to_unknown_code(program) if is_isolated else written
            stored |= private_copies(_with_tied(stored, at_risk))
            self._stored[method] = stored
            self.state = {name: stored[name] for name in stored if name in written} | self.state

    def run(self, method: str, arguments: Iterable[Any], watcher: Watcher | None = None) -> Results:
        signature, copies = self._programs[method].graph_signature, private_copies(dict(enumerate(arguments)))
        names = [spec.arg.name for spec in signature.input_specs if spec.kind is InputKind.USER_INPUT]
        positions, given = {name: index for index, name in enumerate(names)}, iter(copies.values())
        inputs = [
            next(given) if spec.kind is InputKind.USER_INPUT else self._held(method, spec.target)
            for spec in signature.input_specs
        ]
        results = _Interpreter(self._modules[method], watcher, self._delegates).run(*inputs)
        outputs, written = [], dict[str, Tensor]()
        for spec, result in zip(signature.output_specs, results, strict=True):
            if spec.kind is OutputKind.USER_INPUT_MUTATION:
                written[spec.arg.name] = self._write(copies, positions[str(spec.target)], result)
            elif spec.kind.name.endswith("_MUTATION"):
                written[spec.arg.name] = self._write(self.state, spec.target, result)
            elif spec.kind is not OutputKind.TOKEN:
                outputs.append(written.get(spec.arg.name, result))
        return Results(outputs, list(copies.values()))

    def _held(self, method: str, name: str | None) -> Any:
        if name is None:  # This is the token that orders effects.
            return torch.empty(0)
        return self.state.get(name, self._stored[method][name])

    def _write(self, tensors: dict[Any, Tensor], key: Any, value: Tensor) -> Tensor:
        tensors[key] = tensors[key].copy_(value) if self._is_isolated else value
        return tensors[key]


def stored_in(program: ExportedProgram) -> dict[str, Any]:
    """Return the weights, buffers and constants that the program reads, by name and without gradients."""
    stored = {**program.state_dict, **program.constants}
    names = [spec.target for spec in program.graph_signature.input_specs if spec.target in stored]
    return _detached({name: stored[name] for name in names})


def written_by_any(programs: Programs) -> set[str]:
    return {name for program in programs.values() for name in written_state(program)}


def private_copies(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return copies that have the originals' strides, and share memory with each other as those do."""
    return deep_copy(_detached(values))


def graphs_called_by(node: Node) -> list[GraphModule]:
    """Return the graphs that a watcher sees inside a node. A body that torch may run under vmap is hidden."""
    if label_of(node) == _DELEGATE_CALL:
        return [_graph_given_to(node).graph_module]
    is_called_plainly = flow_of(node) or label_of(node).startswith(("wrap_", "invoke_", "switch"))
    return bodies_of(node) if is_called_plainly else []


def _exposed_to_unknown_code(program: ExportedProgram) -> set[str]:
    """Return the names of objects, and of the tensors that reach an operator whose schema may lie."""
    unknown = filter(_runs_unknown_code, program.graph.nodes)
    reached = viewed_by(x for node in unknown for x in node.all_input_nodes)
    inputs = zip(placeholders(program.graph), program.graph_signature.input_specs, strict=True)
    return {spec.target for node, spec in inputs if spec.target and (node in reached or not is_tensor(node))}


def _runs_unknown_code(node: Node) -> bool:
    if operator_of(node):
        return not is_known(node)
    return any(_runs_unknown_code(inner) for body in bodies_of(node) for inner in body.graph.nodes)


def _with_tied(stored: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Return the values of these names, and those that share their memory."""
    storages = {name: storage_id(x) for name, x in stored.items() if is_plain(x)}
    named = {storage for name, storage in storages.items() if name in names}
    return {name: x for name, x in stored.items() if name in names or storages.get(name) in named}


def _graph_given_to(delegate_call: Node) -> ExportedProgram:
    return attribute_of(source_of(delegate_call)).original_module


def _detached(values: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: x.detach() if isinstance(x, Tensor) else x for key, x in values.items()}


class _LoopEnded(Exception):
    """The test of a lowered ``while_loop`` was false."""


class _Interpreter(Interpreter):
    def __init__(self, module: GraphModule, watcher: Watcher | None, delegates: dict[Any, Execution]):
        super().__init__(module)
        self.extra_traceback = False
        self._watcher, self._delegates = watcher, delegates

    def run_node(self, node: Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        run = functools.partial(self._run, node)

        if self._watcher is None or node.op == "output":
            return run(args, kwargs)
        return self._watcher(node, args, kwargs, run)

    def _run(self, node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
        if name_of(node) == _LOOP_EXIT:
            if not args[0]:
                raise _LoopEnded
            return args[0]
        if label_of(node) == _DELEGATE_CALL:
            if (program := _graph_given_to(node)) not in self._delegates:
                self._delegates[program] = Execution({"forward": program}, is_isolated=True)
            return self._delegates[program].run("forward", args[1:], self._watcher).outputs
        if any(isinstance(x, GraphModule) for x in args) and (bodies := graphs_called_by(node)):
            args = tuple(self._function(x) if any(x is body for body in bodies) else x for x in args)
            if any(name_of(inner) == _LOOP_EXIT for inner in bodies[0].graph.nodes):
                return _repeated(*args)
        return getattr(self, node.op)(node.target, args, kwargs)

    def _function(self, body: GraphModule) -> Callable[..., Any]:
        interpreter = _Interpreter(body, self._watcher, self._delegates)
        return lambda *operands: interpreter.run(*operands)


def _repeated(body: Callable[..., Any], carries: Sequence[Any], rows: Sequence[Any], operands: Any) -> list:
    """Run a lowered ``while_loop``, which is a scan of one row that the runtime repeats until its exit."""
    while True:
        try:
            *carries, _ = body(*carries, rows[0][0], *operands)
        except _LoopEnded:
            return [*carries, rows[0]]
