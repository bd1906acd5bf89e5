"""Storing quantized weights where the backend looks for them.

It packs the codes, the scales and the bias of a quantized layer in place, by their names among the
parameters and buffers. So each must be one of those, and belong to one layer alone.
"""

from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.driver.cleanup import erase_unused
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import source_of
from exportslim.ops.qdq import is_dequantize


def with_quantized_weights_as_buffers(program: ExportedProgram) -> ExportedProgram:
    if not any(map(is_dequantize, program.graph.nodes)):
        return program
    editor = Editor(program)
    for weight in [
        x for x in editor.module.graph.nodes if is_dequantize(x) and _is_stored(editor, source_of(x))
    ]:
        for layer in [user for user in weight.users if user.op != "output"]:
            own = Builder(editor, layer, weight).rebuild(weight, {})
            layer.replace_input_with(weight, own)
            for reader in (own, layer):
                _give_own_buffers(editor, reader)
        erase_unused(editor, [weight])
    return editor.finish_program()


def _is_stored(editor: Editor, node: Node) -> bool:
    return node.op == "placeholder" and editor.constant(node) is not None


def _give_own_buffers(editor: Editor, reader: Node) -> None:
    assert editor.signature
    for index, operand in enumerate(reader.all_input_nodes):
        if _is_stored(editor, operand) and (tensor := editor.constant(operand)) is not None:
            buffer = editor.signature.add_buffer(f"{reader.name}_{index}", tensor, operand, persistent=True)
            buffer.meta |= {key: operand.meta[key] for key in ("val", "custom") if key in operand.meta}
            reader.replace_input_with(operand, buffer)
            erase_unused(editor, [operand])
