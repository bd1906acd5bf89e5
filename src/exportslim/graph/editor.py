"""The one editor. It works on a private copy, and keeps values, metadata and signatures true."""

import functools
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import map_aggregate

from exportslim.graph import private, sizes
from exportslim.graph.control_flow import Flow, Role, flow_of, flows_in
from exportslim.graph.copying import copy_module
from exportslim.graph.dialect import copies_name_dim_order, dialect_of
from exportslim.graph.guards import forget_that_slices_are_whole
from exportslim.graph.journal import Journal
from exportslim.graph.nodes import (
    Use,
    attribute_of,
    index_of,
    is_getitem,
    is_tensor,
    operator_of,
    output_node,
    placeholders,
    returned,
    substitute,
    tensors_of,
    value_of,
)
from exportslim.graph.signature import Signature, external_tag_of, is_plain
from exportslim.graph.sizes import Shape
from exportslim.graph.source_calls import SourceCalls
from exportslim.graph.symbols import Symbols


class Editor:
    """Edits a copy of a program, or of a bare graph, which then has no constants.

    Args:
        written_elsewhere: Names of the state that other methods of the model write.
        external: Names of the weights that go to a data file, besides those that are tagged so.
    """

    def __init__(
        self,
        source: ExportedProgram | GraphModule,
        written_elsewhere: Collection[str] = (),
        external: Collection[str] = (),
    ):
        program = source if isinstance(source, ExportedProgram) else None
        self.original: GraphModule = source.graph_module if isinstance(source, ExportedProgram) else source
        self.module = copy_module(self.original)
        self.signature = Signature(program, self.module, written_elsewhere, external) if program else None
        self.dialect = dialect_of(self.module, program)
        self.journal = Journal()
        self.focus: Node | None = None  # the node in hand, to name if a pass fails
        self.stale: set[Node] = set()  # nodes whose operands' strides changed under them
        self.erased: set[Node] = set()
        self.stands_for: dict[Node, Node] = {}  # the last node that each took the place of
        self._program = program
        self._callers: dict[Graph, Flow] = {}
        self._symbols: dict[Graph, Symbols] = {}
        self._outer: dict[Node, Use] = {}
        self.adopt_bodies(self.module)
        self.fake_mode = private.fake_mode_of(
            [value for node in reversed(self.module.graph.nodes) for value in tensors_of(node)]
        )
        forget_that_slices_are_whole(self.nodes(), self.fake_mode)
        self._merge_getitems()
        self._source_calls = SourceCalls(self.nodes())

    # ---- reading

    def modules(self, module: GraphModule | None = None) -> Iterator[GraphModule]:
        """Yield the top level and every control-flow body, outermost first."""
        module = module or self.module
        yield module
        for flow in flows_in(module):
            for body in flow.bodies:
                yield from self.modules(body)

    def nodes(self, module: GraphModule | None = None) -> Iterator[Node]:
        """Yield every node in the order of execution: a body's nodes come just before their call."""
        for node in (module or self.module).graph.nodes:
            if flow := flow_of(node):
                for body in flow.bodies:
                    yield from self.nodes(body)
            self.focus = node
            yield node

    def caller(self, graph: Graph) -> Flow | None:
        return self._callers.get(graph)

    def outermost(self, node: Node) -> Node:
        """Return the node that a body's placeholder stands for in every trip, as far out as it goes."""
        while (use := self._outer.get(node)) and isinstance(use.value, Node):
            node = use.value
        return node

    def readers(self, node: Node) -> Iterator[Node]:
        """Yield the node's users, and those of the placeholders that stand for it in bodies."""
        for user in node.users:
            flow = flow_of(user)
            operands = [operand for operand in flow.operands if operand.use.value is node] if flow else []
            if not operands or any(operand.role is not Role.INVARIANT for operand in operands):
                yield user
            else:
                for inside in (inside for operand in operands for inside in operand.inside):
                    yield from self.readers(inside)

    def constant(self, node: object) -> torch.Tensor | None:
        """Return the tensor behind a node whose value is final, so that passes may compute with it."""
        return None if self.is_external(node) else self.stored(node)

    def stored(self, node: object) -> torch.Tensor | None:
        """Return the tensor behind a constant or an external weight."""
        if self.signature is None or not isinstance(node, Node):
            return None
        node = self.outermost(node)
        if node.op == "get_attr":
            return value if is_plain(value := attribute_of(node)) else None
        return self.signature.stored(node)

    def is_external(self, node: object) -> bool:
        """Whether the node is a weight that goes to a data file, which users may swap for another."""
        if self.signature is None or not isinstance(node, Node):
            return False
        return self.signature.is_external(self.outermost(node))

    @functools.cached_property
    def has_external_weights(self) -> bool:
        return any(map(self.is_external, placeholders(self.module.graph)))

    def external_tag(self, node: Node) -> str | None:
        """Return the name of the data file that a delegate must put this weight in, if it is tagged."""
        return external_tag_of(self.outermost(node))

    def state_name(self, node: Node) -> str | None:
        """Return the name under which the program stores a weight or a buffer."""
        spec = self.signature.specs.get(self.outermost(node)) if self.signature else None
        return spec.target if spec else None

    @property
    def output_specs(self) -> list[OutputSpec]:
        return list(self.signature.outputs) if self.signature else []

    def written_input(self, output: OutputSpec) -> str | None:
        """Return the name of the placeholder that a result is the new value of."""
        if self.signature is None or not output.kind.name.endswith("_MUTATION"):
            return None
        specs = self.signature.specs.items()
        return next(node.name for node, spec in specs if output.target == (spec.target or spec.arg.name))

    def symbols(self, graph: Graph) -> Symbols:
        if graph not in self._symbols:
            self._symbols[graph] = Symbols(graph)
        return self._symbols[graph]

    @functools.cached_property
    def copies_name_dim_order(self) -> bool:
        return copies_name_dim_order(self.original, self._program)

    # ---- fake values

    def evaluate(self, target: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Return what a call would produce, as a fake value."""
        with private.faking(self.fake_mode):
            args, kwargs = map_aggregate(map_arg((args, kwargs), value_of), self._adopted)
            return target(*args, **kwargs)

    def blank(self, like: torch.Tensor, shape: Shape) -> torch.Tensor:
        """Return a contiguous fake tensor."""
        with private.faking(self.fake_mode):
            return torch.empty(list(shape), dtype=like.dtype, device=like.device)

    def _adopted(self, value: Any) -> Any:
        # ExecuTorch makes the values of the constants that it lifts under other modes.
        if isinstance(value, torch.Tensor) and not private.belongs_to(value, self.fake_mode):
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
        return value

    def set_value(self, node: Node, value: Any) -> None:
        if _strides(node.meta.get("val")) != _strides(value):
            self.stale.update(node.users)
        node.meta["val"] = value
        node.meta.pop("tensor_meta", None)

    def refresh(self, node: Node) -> None:
        """Evaluate a call again, for its operands' new strides, unless that would make a new symbol."""
        is_call = operator_of(node) or is_getitem(node)
        if is_call and tensors_of(node) and not node.meta.get("unbacked_bindings"):
            self.set_value(node, self.evaluate(node.target, node.args, node.kwargs))

    # ---- changing

    def replace(self, old: Node, new: Node | float) -> None:
        """Send every user of ``old`` to ``new``, which must hold the same value."""
        if not isinstance(new, Node):
            substitute(old, new)
            return
        if is_tensor(old):
            before, after = value_of(old), value_of(new)
            shapes = [list(map(sizes.hint, value.shape)) for value in (before, after)]
            if before.dtype != after.dtype or shapes[0] != shapes[1]:
                raise AssertionError(f"{old.name} is {before}, but its replacement is {after}")
        if _strides(value_of(old)) != _strides(value_of(new)):
            self.stale.update(old.users)
        self.stands_for[new] = old
        old.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)

    def rewire(self, use: Use, new: Node) -> None:
        if use.value is not new:
            if _strides(value_of(use.value)) != _strides(value_of(new)):
                self.stale.add(use.user)
            self.stands_for[new] = use.value
            use.assign(new)

    def erase(self, node: Node) -> None:
        graph = node.graph
        self.stale.discard(node)
        self.erased.add(node)
        if node.op == "placeholder" and self.signature and node in self.signature.specs:
            self.signature.remove(node)
        else:
            graph.erase_node(node)

    def add_constant(self, tensor: torch.Tensor, graph: Graph, exclusive: bool = False) -> Node:
        """Return a new constant, handed down to the graph that needs it."""
        assert self.signature, "only a program can hold constants"
        # A view would keep its whole base alive, and be saved with it.
        owns_storage = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
        if not owns_storage:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        value = self.blank(tensor, tensor.shape)
        # Being contiguous leaves the stride of an axis of length one open, and retracing reads it.
        node = self.signature.add(tensor.detach().as_strided(value.shape, value.stride()), exclusive)
        node.meta.setdefault("val", value)
        return self.hand_down(node, graph)

    def hand_down(self, node: Node, graph: Graph) -> Node:
        """Return what stands for an outer node in a body, passing it as an operand if need be."""
        if node.graph is graph:
            return node
        flow = self._callers[graph]
        node = self.hand_down(node, flow.call.graph)
        position = flow.convention.operands[Role.INVARIANT]
        if node not in (passed := flow.values(Role.INVARIANT)):
            flow.call.update_arg(position, _like(flow.call.args[position], [*passed, node]))
            for body in flow.bodies:
                follower = next(n for n in body.graph.nodes if n.op != "placeholder")
                with body.graph.inserting_before(follower):
                    inside = body.graph.placeholder(node.name)
                inside.target, inside.meta["val"] = inside.name, value_of(node)
            self._link(flow)
        operand = next(o for o in flow.operands if o.role is Role.INVARIANT and o.use.value is node)
        return next(inside for inside in operand.inside if inside.graph is graph)

    def return_as_new_values(self, values: Mapping[Node, Node]) -> None:
        """Make nodes the new values of buffers' placeholders, ahead of the other results."""
        assert self.signature
        output, specs = output_node(self.module.graph), self.signature.specs
        output.args = ((*values.values(), *returned(self.module.graph)),)
        self.signature.outputs[:0] = [
            OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(value.name), specs[buffer].target)
            for buffer, value in values.items()
        ]

    def drop_operands(self, flow: Flow, indices: Collection[int]) -> None:
        """Remove operands that no body reads, counted as the bodies' placeholders are."""
        operands = flow.operands
        for role, position in flow.convention.operands.items():
            kept = [o.use.value for i, o in enumerate(operands) if o.role is role and i not in indices]
            flow.call.update_arg(position, _like(flow.call.args[position], kept))
        for index in indices:
            for inside in operands[index].inside:
                self._outer.pop(inside, None)
                self.erase(inside)
        self._link(flow)

    def drop_results(self, flow: Flow, indices: Collection[int]) -> None:
        """Remove results that nobody takes. A carry's operand must be dropped next."""
        values = flow.call.meta["val"]
        kept = [index for index in range(len(values)) if index not in indices]
        for body in flow.producers:
            output, results = output_node(body.graph), returned(body.graph)
            output.args = (_like(output.args[0], [results[index] for index in kept]),)
        flow.call.meta["val"] = _like(values, [values[index] for index in kept])
        for getitem in list(flow.call.users):
            getitem.update_arg(1, kept.index(index_of(getitem)))

    def retype(self, flow: Flow, node: Node, value: torch.Tensor) -> None:
        """Give another shape to a body's placeholder or to a result of the call."""
        self.set_value(node, value)
        node.meta.pop("input_spec", None)
        self._forget_symbols(flow)
        index = index_of(node) if is_getitem(node) else placeholders(node.graph).index(node)
        if is_getitem(node) or index < flow.carries:
            values = flow.call.meta["val"]
            flow.call.meta["val"] = _like(values, [*values[:index], value, *values[index + 1 :]])

    def adopt_bodies(self, module: GraphModule) -> None:
        """Learn of the control-flow calls in a module, at any depth."""
        for flow in flows_in(module):
            self._link(flow)
            for body in flow.bodies:
                self.adopt_bodies(body)

    def _link(self, flow: Flow) -> None:
        for body in flow.bodies:
            self._callers[body.graph] = flow
        self._forget_symbols(flow)
        for operand in flow.operands:
            if operand.role is Role.INVARIANT:
                self._outer.update(dict.fromkeys(operand.inside, operand.use))

    def _forget_symbols(self, flow: Flow) -> None:
        for body in flow.bodies:
            self._symbols.pop(body.graph, None)

    def _merge_getitems(self) -> None:
        """Passes count on one node a result."""
        for module in self.modules():
            first: dict[tuple, Node] = {}
            for node in module.graph.find_nodes(op="call_function", target=operator.getitem):
                if isinstance(node.args[1], int) and first.setdefault(node.args, node) is not node:
                    node.replace_all_uses_with(first[node.args])
                    module.graph.erase_node(node)

    # ---- finishing

    def finish_module(self) -> GraphModule:
        self._tidy()
        self.module.recompile()
        return self.module

    def finish_program(self) -> ExportedProgram:
        assert self.signature
        self._tidy()
        return self.signature.program()

    def _tidy(self) -> None:
        self._source_calls.disown_changed(self.nodes())
        for module in self.modules():
            output = output_node(module.graph)
            if "val" in output.meta:
                output.meta["val"] = map_arg(output.args[0], value_of)
            fetched = {
                str(n.target).split(".")[0] for n in module.graph.nodes if n.op in ("get_attr", "call_module")
            }
            for name, child in list(module.named_children()):
                if isinstance(child, GraphModule) and name not in fetched:
                    delattr(module, name)
            if module is not self.module:
                module.recompile()


def _strides(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_strides(item) for item in value]
    return tuple(map(sizes.key, value.stride())) if isinstance(value, torch.Tensor) else None


def _like(sequence: object, items: Iterable[Any]) -> Any:
    return tuple(items) if isinstance(sequence, tuple) else list(items)
