"""Buffers that a method writes: what they start as, and when they may be updated where they lie."""

from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import Use, name_of, operands_of, output_node, placeholders, returned, source_of


def default_backend_config(edge: EdgeProgramManager) -> ExecutorchBackendConfig:
    """ExecuTorch's pass takes every ``index_put`` or none, and overlooks views of what it overwrites."""
    programs = map(edge.exported_program, sorted(edge.methods))
    updates = [(p, node) for p in programs for node in p.graph.nodes if name_of(node) == "index_put"]
    is_safe = all(_replaces_its_buffer(*update) for update in updates)
    return ExecutorchBackendConfig(run_reinplace_pass=bool(updates) and is_safe)


def _replaces_its_buffer(program: ExportedProgram, update: Node) -> bool:
    """Whether the update alone reads a buffer's old value, and is returned as its new value alone."""
    signature, old = program.graph_signature, source_of(update)
    outputs = zip(signature.output_specs, returned(program.graph), strict=True)
    written = [spec.target for spec, result in outputs if result is update]
    buffer = signature.inputs_to_buffers.get(old.name)
    reads_once = len(old.users) == 1 and sum(x is old for _, x in operands_of(update)) == 1
    return buffer is not None and written == [buffer] and reads_once


def keep_initial_state(program: ExportedProgram) -> None:
    """Unless asked, ExecuTorch does not store what a written buffer starts as, and so starts it at zero."""
    signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
    for node in placeholders(program.graph):
        name = signature.inputs_to_buffers.get(node.name)
        if name in signature.buffers_to_mutate.values() and stored[name].any():
            node.meta["et_init_buffer"] = True


def with_passed_on_state_copied(program: ExportedProgram) -> ExportedProgram:
    """ExecuTorch takes any buffer that is returned as a new value for one written in place, and skips it."""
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
