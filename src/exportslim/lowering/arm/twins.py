"""Keeping apart the operators that differ only in how they are quantized.

    return cat([x + y, z * 8], 1), x + y

The quantizer gives the first sum the wide range of the ``cat``, and the second a range of its own.
Arm's backend moves those ranges into metadata and then merges calls with equal arguments, so one
sum is read at the other's scale. A copy of an integer operand makes the arguments differ. The
backend removes the copy later, once scales are operators again.
"""

from collections.abc import Hashable

from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram
from torch.fx import Graph, Node, map_arg

from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import is_getitem, name_of, operator_of, source_of
from exportslim.graph.quantization import is_conversion, is_dequantize, is_quantize, parameters_of

# The backend fuses these into the operator before them, which then takes their quantization.
_ACTIVATIONS = ("relu", "hardtanh")


class SeparateTwins(ExportedProgramPassBase):
    def call(self, program: ExportedProgram) -> ExportedProgramPassResult:
        if not _twins(program.graph):
            return ExportedProgramPassResult(program, False)
        editor = Editor(program)
        for twin, copies in _twins(editor.module.graph).items():
            _read_through_copies(editor, twin, copies)
        return ExportedProgramPassResult(editor.finish_program(), True)


def _twins(graph: Graph) -> dict[Node, int]:
    """Each call with an earlier twin, and how many other quantizations of it came before its own."""
    numbers: dict[Node, int] = {}
    calls: dict[str, int] = {}
    quantizations: dict[int, dict[Hashable, int]] = {}
    twins = {}
    for node in graph.nodes:
        if is_conversion(node):
            numbers[node] = numbers[source_of(node)]
            continue
        arguments = map_arg((node.args, sorted(node.kwargs.items())), lambda source: f"%{numbers[source]}")
        numbers[node] = calls.setdefault(repr((node.op, node.target, arguments)), len(calls))
        if operator_of(node) and any(map(is_dequantize, node.all_input_nodes)):
            seen = quantizations.setdefault(numbers[node], {})
            if rank := seen.setdefault((_quantized_from(node), _quantized_to(node)), len(seen)):
                twins[node] = rank
    return twins


def _quantized_from(node: Node) -> str:
    return repr([parameters_of(source) for source in node.all_input_nodes if is_dequantize(source)])


def _quantized_to(node: Node) -> frozenset[Hashable]:
    return frozenset(
        repr(parameters_of(user)) if is_quantize(user) else (repr(user.args[1:]), _quantized_to(user))
        for user in node.users
        if is_quantize(user) or is_getitem(user) or name_of(user) in _ACTIVATIONS
    )


def _read_through_copies(editor: Editor, twin: Node, copies: int) -> None:
    """Copies of one tensor would be merged too, so each twin reads through a chain of its own length."""
    operands = filter(is_dequantize, twin.all_input_nodes)
    operand = min(operands, key=lambda each: editor.constant(source_of(each)) is not None)  # not a weight
    builder, integers = Builder(editor, twin), source_of(operand)
    for _ in range(copies):
        integers = builder.clone(integers)
    twin.replace_input_with(operand, builder.rebuild(operand, {"input": integers}))
    if not operand.users:
        editor.erase(operand)
