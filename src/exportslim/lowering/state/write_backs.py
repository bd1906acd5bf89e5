"""Making sure that a buffer's new value is written back."""

from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import Use, output_node, returned


def with_passed_on_state_copied(program: ExportedProgram) -> ExportedProgram:
    """Copy a buffer that is another's new value. ExecuTorch would skip it as a write in place."""
    results = zip(program.graph_signature.output_specs, returned(program.graph), strict=True)
    passed_on = [i for i, (spec, x) in enumerate(results) if spec.target and x.op == "placeholder"]
    if not passed_on:
        return program
    editor = Editor(program)
    output = output_node(editor.module.graph)
    for index in passed_on:
        use = Use(output, (0, index))
        if use.value.name != editor.written_input(editor.output_specs[index]):
            editor.rewire(use, Builder(editor, output, use.value).clone(use.value))
    return editor.finish_program()


def put_written_inputs_first(program: ExportedProgram) -> None:
    """Reorder a program's results in place.

    ExecuTorch moves the results that need a copy to the front, but leaves their specs where they were. A
    buffer that is updated in place would then be returned to the caller instead of a written input.
    """
    specs = program.graph_signature.output_specs
    results = sorted(
        zip(specs, returned(program.graph), strict=True),
        key=lambda result: result[0].kind is not OutputKind.USER_INPUT_MUTATION,
    )
    if [spec for spec, _ in results] != specs:
        specs[:] = [spec for spec, _ in results]
        output_node(program.graph).args = (tuple(node for _, node in results),)
        program.graph_module.recompile()
