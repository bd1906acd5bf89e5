"""Joining lowered pieces, in the forms that ExecuTorch's emitter and memory planner get right.

- A body returns only tensors that it made. The runtime copies carries back one at a time, and the
  planner ends an operand's life at the call, so a result that is an operand would be overwritten.
- A ``cond``'s results are copied at once. They point into memory that the next body reuses.
- ``map`` becomes a ``scan`` without carries, since it is emitted for one input and output only.
- Rows of a dynamic size are stacked at their largest size and cropped, since stacking cannot resize.
- ``while_loop`` becomes a ``scan`` too: see ``executorch/patches/while_loops.py``.
"""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec
from torch.fx import Graph, GraphModule, Node

from exportslim.errors import InputError
from exportslim.graph import private, sizes
from exportslim.graph.builder import Builder
from exportslim.graph.control_flow import Role
from exportslim.graph.copying import attach
from exportslim.graph.editor import Editor
from exportslim.graph.journal import source_line_of
from exportslim.graph.nodes import (
    index_of,
    output_node,
    placeholders,
    shape_of,
    source_of,
    value_of,
)
from exportslim.graph.signature import external_tag_of
from exportslim.graph.sizes import Shape, Size
from exportslim.graph.symbols import dynamic_sizes_of
from exportslim.lowering.executorch.operators import eval_upper_bound
from exportslim.lowering.executorch.patches.while_loops import exit_unless
from exportslim.lowering.flow.layouts import copied, format_of, in_format
from exportslim.lowering.flow.outlining import Call, Piece, stand_ins
from exportslim.ops.families import is_reshape

aten = torch.ops.aten

_CONTIGUOUS = torch.contiguous_format


def stitch(piece: Piece, lowered: Mapping[str, ExportedProgram]) -> ExportedProgram:
    if not piece.calls:
        return lowered[piece.name]
    editor = Editor(lowered[piece.name])
    for index, stand_in in list(stand_ins(editor.module)):
        call = piece.calls[index]
        seam = _Seam(editor, stand_in, call, [stitch(body, lowered) for body in call.bodies])
        {"cond": seam.branch, "while_loop": seam.repeat}.get(call.kind, seam.scan)()
    return editor.finish_program()


class _Seam:
    """One stand-in, on its way back to being control flow."""

    def __init__(self, editor: Editor, stand_in: Node, call: Call, bodies: list[ExportedProgram]):
        self._editor, self._stand_in, self._bodies = editor, stand_in, bodies
        self._before = Builder(editor, stand_in)
        self._operands: dict[Role, list[Any]] = {role: [] for role in Role}
        given = stand_in.args[len(stand_in.args) - len(call.roles) :]
        for role, item, inside in zip(call.roles, given, _inputs(bodies[0]), strict=True):
            wanted = _CONTIGUOUS if role is Role.SLICED else format_of(value_of(inside))
            self._operands[role].append(in_format(self._before, item, wanted))

    def branch(self) -> None:
        shells = [self._shell(), self._shell()]
        predicate, operands = self._stand_in.args[1], self._operands[Role.INVARIANT]
        call = self._call(torch.ops.higher_order.cond, predicate, *shells, operands)
        formats = [format_of(value) for value in value_of(self._stand_in)]
        for shell, body in zip(shells, self._bodies, strict=True):
            builder, inputs = self._enter(shell)
            _return(builder, _inline(builder, body, inputs), formats)
        self._hand_over(call, value_of(self._stand_in), copy=True)

    def scan(self) -> None:
        shell = self._shell()
        call = self._call(torch.ops.higher_order.scan, shell, *self._operands.values())
        builder, inputs = self._enter(shell)
        results, carries = _inline(builder, self._bodies[0], inputs), len(self._operands[Role.CARRY])
        results[carries:] = [_at_largest_size(builder, row) for row in results[carries:]]
        _return(builder, results, self._loop_formats())
        trips = shape_of(self._operands[Role.SLICED][0])[0]
        stacks = [self._editor.blank(value_of(row), [trips, *shape_of(row)]) for row in results[carries:]]
        self._hand_over(call, [*map(value_of, self._operands[Role.CARRY]), *stacks])

    def repeat(self) -> None:
        one_step = self._before.constant(torch.zeros(1, 1, dtype=torch.bool))
        self._operands[Role.SLICED].append(one_step)
        shell = self._shell()
        call = self._call(torch.ops.higher_order.scan, shell, *self._operands.values())
        builder, inputs = self._enter(shell)
        del inputs[len(self._operands[Role.CARRY])]
        test, body = self._bodies
        # Returned as a result to stack, which keeps it from being removed as dead.
        marker = builder.call(exit_unless, *_inline(builder, test, inputs))
        _return(builder, [*_inline(builder, body, inputs), marker], [*self._loop_formats(), _CONTIGUOUS])
        self._hand_over(call, list(map(value_of, self._operands[Role.CARRY])))

    def _shell(self) -> Node:
        """Fetch a new body that takes the operands and does nothing yet."""
        graph = Graph()
        for role, items in self._operands.items():
            for item in items:
                value = value_of(item)
                if role is Role.SLICED:
                    value = self._editor.blank(value, value.shape[1:])
                inside = graph.placeholder(role.value)
                inside.target, inside.meta["val"] = inside.name, value
        graph.output(())
        with self._stand_in.graph.inserting_before(self._stand_in):
            return self._stand_in.graph.get_attr(attach(self._editor.module, "body", GraphModule({}, graph)))

    def _call(self, target: Any, *args: Any) -> Node:
        with self._stand_in.graph.inserting_before(self._stand_in):
            call = self._stand_in.graph.call_function(target, args)
        call.meta = dict(self._stand_in.meta)
        self._editor.adopt_bodies(self._editor.module)
        return call

    def _enter(self, shell: Node) -> tuple[Builder, list[Node]]:
        graph = self._editor.module.get_submodule(str(shell.target)).graph
        assert isinstance(graph, Graph)
        inputs = placeholders(graph)[: sum(map(len, self._operands.values()))]  # weights may follow
        return Builder(self._editor, output_node(graph), self._stand_in), inputs

    def _loop_formats(self) -> list[torch.memory_format]:
        carried = [format_of(value_of(carry)) for carry in self._operands[Role.CARRY]]
        return carried + [_CONTIGUOUS] * (len(value_of(self._stand_in)) - len(carried))

    def _hand_over(self, call: Node, values: list[torch.Tensor], copy: bool = False) -> None:
        """Give the stand-in's users the call's results, in the shapes and formats that they expect."""
        call.meta["val"] = values
        for getitem in list(self._stand_in.users):
            index = index_of(getitem)
            declared = value_of(self._stand_in)[index]
            result = _cropped(self._before, self._before.call(operator.getitem, call, index), declared.shape)
            # The emitter makes a stacked result dynamic, and then refuses a static view of it.
            is_viewed = index >= len(self._operands[Role.CARRY]) and any(map(is_reshape, getitem.users))
            result = (copied if copy or is_viewed else in_format)(self._before, result, format_of(declared))
            getitem.replace_all_uses_with(result)
            self._editor.erase(getitem)
        fetch = source_of(self._stand_in)
        self._editor.erase(self._stand_in)
        self._editor.erase(fetch)
        delattr(self._editor.module, str(fetch.target))


def _inputs(body: ExportedProgram) -> list[Node]:
    specs = zip(placeholders(body.graph), body.graph_signature.input_specs, strict=True)
    return [node for node, spec in specs if spec.kind is InputKind.USER_INPUT]


def _inline(builder: Builder, body: ExportedProgram, inputs: list[Node]) -> list[Node]:
    """Copy a lowered body in. The weights that no delegate took become operands again."""
    stored, given = {**body.state_dict, **body.constants}, iter(inputs)
    operands: list[Node | None] = []
    for node, spec in zip(placeholders(body.graph), body.graph_signature.input_specs, strict=True):
        if spec.kind is InputKind.USER_INPUT:
            operands.append(next(given))
        elif node.users:
            weight = _weight(builder, node, spec, stored[str(spec.target)])
            operands.append(in_format(builder, weight, format_of(value_of(node))))
        else:
            operands.append(None)
    return builder.inline(body.graph_module, operands)


def _weight(builder: Builder, placeholder: Node, spec: InputSpec, tensor: torch.Tensor) -> Node:
    if external_tag_of(placeholder) is None:
        return builder.constant(tensor, like=placeholder)
    assert builder.editor.signature
    weight = builder.editor.signature.add_external(spec, tensor)
    weight.meta = dict(placeholder.meta)
    return builder.editor.hand_down(weight, builder.before.graph)


def _return(builder: Builder, results: list[Node], formats: list[torch.memory_format]) -> None:
    owned = [
        (copied if result.op == "placeholder" else in_format)(builder, result, memory_format)
        for result, memory_format in zip(results, formats, strict=True)
    ]
    builder.before.args = (owned,)


def _at_largest_size(builder: Builder, row: Node) -> Node:
    if sizes.is_static(*shape_of(row)):
        return row
    margins = []
    for dim, size in reversed(list(enumerate(shape_of(row)))):
        actual = size if isinstance(size, int) else builder.call(aten.sym_size.int, row, dim)
        margins += [0, 0 if actual is size else builder.call(operator.sub, eval_upper_bound(size), actual)]
    return builder.call(aten.constant_pad_nd.default, row, margins)


def _cropped(builder: Builder, x: Node, shape: Shape) -> Node:
    for dim, (size, wanted) in enumerate(zip(shape_of(x), shape, strict=True)):
        if sizes.is_static(size) and not sizes.is_static(wanted):
            x = builder.call(aten.slice.Tensor, x, dim, 0, _size_before(builder, x, wanted))
    return x


def _size_before(builder: Builder, stacked: Node, size: Size) -> Size | Node:
    """Return a size of a loop's result, from the inputs or else from an earlier node that has it."""
    expression = private.expression_of(size)
    if builder.editor.symbols(stacked.graph).can_emit(expression):
        return size
    for node in itertools.takewhile(lambda node: node is not stacked, stacked.graph.nodes):
        for dim, held in dynamic_sizes_of(node):
            if private.expression_of(held) == expression:
                return node if dim is None else builder.call(aten.sym_size.int, node, dim)
    raise InputError(
        f"The loop at {source_line_of(stacked)} stacks rows whose size depends on data or on arithmetic in "
        "its body, which ExecuTorch cannot run. Pad the rows to a size that is computed before the loop."
    )
