"""Weights that are tensor subclasses, as torchao's ``quantize_`` leaves them."""

from torch.export import ExportedProgram

from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import name_of, source_of
from exportslim.graph.signature import is_plain

_INNER_TENSOR = "export::access_subclass_inner_tensor"


def with_subclasses_unwrapped(program: ExportedProgram) -> ExportedProgram:
    """Return the program with plain constants for the parts of each weight that is a tensor subclass."""
    if not any(name_of(node) == _INNER_TENSOR for node in program.graph.nodes):
        return program
    editor, stored = Editor(program), {**program.state_dict, **program.constants}
    assert editor.signature
    written = {spec.target for spec in program.graph_signature.output_specs}
    specs = editor.signature.specs.items()
    values = {node: stored[spec.target] for node, spec in specs if spec.target in stored.keys() - written}
    parts = [node for node in editor.module.graph.nodes if name_of(node) == _INNER_TENSOR]
    for part in parts:
        if source_of(part) in values:
            values[part] = getattr(values[source_of(part)], str(part.args[1]))
            if is_plain(values[part]):
                editor.replace(part, Builder(editor, part).constant(values[part].detach()))
    for node in dict.fromkeys([*reversed(parts), *map(source_of, parts)]):
        if node in values and not node.users:
            editor.erase(node)
    return editor.finish_program()
