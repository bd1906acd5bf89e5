"""Cutting a program into flat pieces, one for its top level and one for each body.

    y = cond(p, yes, no, (x, weight))    ->    y = stand_in(p, x)
                                               yes(x), no(x): programs that own ``weight``

A stand-in is the call of a delegate that no backend made. Every pass and partitioner leaves such a
call alone, and its shapes come from running the program inside it, which is the original call.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from exportslim.driver.cleanup import erase_unused
from exportslim.graph.control_flow import Flow, Operand, Role, bodies_of, flow_of, flows_in
from exportslim.graph.copying import attach
from exportslim.graph.editor import Editor
from exportslim.graph.extraction import Extraction
from exportslim.graph.literals import with_literals_lifted
from exportslim.graph.nodes import attribute_of, placeholders, returned, source_of, value_of
from exportslim.lowering.executorch.operators import (
    LoweredBackendModule,
    delegate_calls,
    executorch_call_delegate,
)
from exportslim.lowering.flow import layouts
from exportslim.lowering.flow.numbers import pass_numbers_as_tensors

aten = torch.ops.aten

_STAND_IN = "exportslim.outlined"


@dataclass(frozen=True)
class Call:
    """A control-flow call that was cut out. Its stand-in takes the predicate, if any, then the operands."""

    kind: str
    roles: list[Role]
    bodies: list["Piece"]


@dataclass(frozen=True)
class Piece:
    name: str
    program: ExportedProgram
    calls: list[Call]

    def with_bodies(self) -> Iterator["Piece"]:
        yield self
        for call in self.calls:
            for body in call.bodies:
                yield from body.with_bodies()


def with_control_flow_exposed(program: ExportedProgram) -> ExportedProgram:
    """Inline wrappers, such as that of ``torch.no_grad``, if one holds a branch or a loop; lift literals."""
    if _hides_control_flow(program.graph_module):
        program = program.run_decompositions({})
    return with_literals_lifted(program)


def outline(name: str, program: ExportedProgram, written: frozenset[str]) -> Piece:
    """``written`` names the buffers that any method writes, which a body must not take for weights."""
    if not flows_in(program.graph_module):
        return Piece(name, program, [])
    editor = Editor(program, written)
    calls = []
    for index, flow in enumerate(flows_in(editor.module)):
        pass_numbers_as_tensors(editor, flow)
        cut = _Cut(editor, program, flow)
        bodies = [
            outline(f"{name}/{flow.call.name}.{number}", cut.body_program(number), written)
            for number in range(len(flow.bodies))
        ]
        calls.append(Call(flow.kind, [operand.role for operand in cut.operands], bodies))
        cut.leave_stand_in(index)
    erase_unused(editor, placeholders(editor.module.graph))
    return Piece(name, editor.finish_program(), calls)


def stand_ins(module: GraphModule) -> Iterator[tuple[int, Node]]:
    """Each stand-in that is still there, with the index of its ``Call``."""
    for node in delegate_calls(module):
        if (delegate := attribute_of(source_of(node))).backend_id == _STAND_IN:
            yield int(delegate.processed_bytes), node


class _Cut:
    """One control-flow call, on its way out of a graph."""

    def __init__(self, editor: Editor, program: ExportedProgram, flow: Flow):
        self._editor, self._program, self._flow = editor, program, flow
        self._keeps_formats = layouts.asks_for_channels_last(editor)
        self._weights = [operand for operand in flow.operands if self._is_weight(operand)]
        self.operands = [operand for operand in flow.operands if not self._is_weight(operand)]

    def body_program(self, number: int) -> ExportedProgram:
        graph, body = self._flow.bodies[number].graph, Extraction(self._editor)
        for operand in self._weights:
            if operand.inside[number].users:
                body.add_weight(operand.inside[number])
        for operand in self.operands:
            inside = operand.inside[number]
            body.add_input(inside, self._declared(value_of(inside), operand.role is Role.SLICED))
        for node in graph.nodes:
            if node.op not in ("placeholder", "output"):
                body.add_copy(node)
        return body.finish([body.copies[node] for node in returned(graph)], self._program.range_constraints)

    def leave_stand_in(self, index: int) -> None:
        call, fetches = self._flow.call, set(self._flow.body_nodes)
        given = [operand.use.value for operand in self.operands]
        if not self._flow.convention.is_loop:
            given.insert(0, call.args[0])
        program = self._call_program(given)
        delegate = LoweredBackendModule(program, _STAND_IN, b"%d" % index, [])
        with call.graph.inserting_before(call):
            fetch = call.graph.get_attr(attach(self._editor.module, "lowered_module", delegate))
        call.target, call.args = executorch_call_delegate, (fetch, *given)
        call.meta["val"] = [value_of(result) for result in returned(program.graph)]
        erase_unused(self._editor, fetches)

    def _call_program(self, given: list[Node]) -> ExportedProgram:
        alone = Extraction(self._editor)
        for operand in self._weights:
            alone.add_weight(operand.use.value)
        for item in given:
            alone.add_input(item, self._declared(value_of(item)))
        for fetch in dict.fromkeys(self._flow.body_nodes):
            alone.add_copy(fetch)
        call, results = alone.add_copy(self._flow.call), []
        for index, value in enumerate(value_of(call)):
            is_stacked = self._flow.convention.is_loop and index >= self._flow.carries
            declared = self._declared(value, is_stacked)
            result = alone.add_call(value, operator.getitem, call, index)
            memory_format = layouts.format_of(declared)
            results.append(alone.add_call(declared, aten.clone.default, result, memory_format=memory_format))
        return alone.finish(results, self._program.range_constraints)

    def _is_weight(self, operand: Operand) -> bool:
        return operand.role is Role.INVARIANT and self._editor.stored(operand.use.value) is not None

    def _declared(self, value: torch.Tensor, is_sliced: bool = False) -> torch.Tensor:
        keep = self._keeps_formats and not is_sliced
        return layouts.blank(
            self._editor, value, layouts.format_of(value) if keep else torch.contiguous_format
        )


def _hides_control_flow(module: GraphModule, wrapped: bool = False) -> bool:
    return (wrapped and bool(flows_in(module))) or any(
        _hides_control_flow(body, wrapped or not flow_of(node))
        for node in module.graph.nodes
        for body in bodies_of(node)
    )
