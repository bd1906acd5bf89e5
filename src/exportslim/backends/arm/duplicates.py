"""Keeping apart the operators that differ only in how they are quantized.

    return cat([x + y, z * 8], 1), x + y

The quantizer gives the first sum the wide range of the ``cat``, and the second a range of its own.
Arm's backend moves those ranges into metadata and then merges calls with equal arguments, so one
sum is read at the other's scale. A copy of an integer operand makes the arguments differ. The
backend removes the copy later, once scales are operators again.
"""

from collections.abc import Hashable

from torch.export import ExportedProgram
from torch.fx import Graph, Node, map_arg

from exportslim.driver.cleanup import erase_unused
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import is_getitem, name_of, operator_of, source_of
from exportslim.ops.qdq import is_conversion, is_dequantize, is_quantize, parameters_of

# The backend fuses these into the operator before them, which then takes their quantization.
_ACTIVATIONS = ("relu", "hardtanh")


def with_duplicates_separated(program: ExportedProgram) -> ExportedProgram:
    if not _duplicates(program.graph):
        return program
    editor = Editor(program)
    for duplicate, copies in _duplicates(editor.module.graph).items():
        _read_through_copies(editor, duplicate, copies)
    return editor.finish_program()


def _duplicates(graph: Graph) -> dict[Node, int]:
    """Each call with an earlier duplicate, and how many other quantizations of it came before its own."""
    numbers: dict[Node, int] = {}
    calls: dict[str, int] = {}
    quantizations: dict[int, dict[Hashable, int]] = {}
    duplicates = {}
    for node in graph.nodes:
        if is_conversion(node):
            numbers[node] = numbers[source_of(node)]
            continue
        arguments = map_arg((node.args, sorted(node.kwargs.items())), lambda source: f"%{numbers[source]}")
        numbers[node] = calls.setdefault(repr((node.op, node.target, arguments)), len(calls))
        if operator_of(node) and any(map(is_dequantize, node.all_input_nodes)):
            seen = quantizations.setdefault(numbers[node], {})
            if rank := seen.setdefault((_quantized_from(node), _quantized_to(node)), len(seen)):
                duplicates[node] = rank
    return duplicates


def _quantized_from(node: Node) -> str:
    return repr([parameters_of(source) for source in node.all_input_nodes if is_dequantize(source)])


def _quantized_to(node: Node) -> frozenset[Hashable]:
    return frozenset(
        repr(parameters_of(user)) if is_quantize(user) else (repr(user.args[1:]), _quantized_to(user))
        for user in node.users
        if is_quantize(user) or is_getitem(user) or name_of(user) in _ACTIVATIONS
    )


def _read_through_copies(editor: Editor, duplicate: Node, copies: int) -> None:
    """Copies of one tensor would be merged too, so each duplicate reads through a chain of its own length."""
    operands = filter(is_dequantize, duplicate.all_input_nodes)
    operand = min(operands, key=lambda each: editor.constant(source_of(each)) is not None)  # not a weight
    builder, integers = Builder(editor, duplicate), source_of(operand)
    for _ in range(copies):
        integers = builder.clone(integers)
    duplicate.replace_input_with(operand, builder.rebuild(operand, {"input": integers}))
    erase_unused(editor, [operand])
