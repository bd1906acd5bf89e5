"""When a cache may be updated where it lies, and not copied out and back for each token."""

from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.graph.nodes import name_of, operands_of, returned, source_of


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
