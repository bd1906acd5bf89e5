"""Buffers that a method writes: what they start as, under each of ExecuTorch's options for them."""

from collections.abc import Mapping

import torch
from executorch.exir import ExecutorchBackendConfig, ExecutorchProgramManager
from executorch.exir.schema import Buffer, Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.errors import InputError
from exportslim.graph.builder import Builder
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import Use, output_node, placeholders, returned
from exportslim.lowering import private


def keep_initial_state(programs: Mapping[str, ExportedProgram], config: ExecutorchBackendConfig) -> None:
    """Have the file store each written buffer that does not start at zero, which ExecuTorch does not.

    Raises:
        InputError: The configuration cannot keep a buffer's first value.
    """
    for method, program in programs.items():
        planner = config.memory_planning_pass
        planner = planner.get(method) if isinstance(planner, dict) else planner
        written = program.graph_signature.buffers_to_mutate.values()
        for name, node in _buffers(program).items():
            if name in written and not starts_at_zero(_first_value(program, name)):
                holders = [other for other in programs if name in _buffers(programs[other])]
                _check_can_store(name, planner, holders)
                node.meta["et_init_buffer"] = True


def _check_can_store(buffer: str, planner: object, methods: list[str]) -> None:
    if not getattr(planner, "alloc_mutable_buffers", True):
        raise InputError(
            f"The buffer {buffer!r} does not start at zero, and with alloc_mutable_buffers=False the file "
            "cannot hold its first value. Export it as zeros and fill it in the application, or let the "
            "runtime allocate it."
        )
    if getattr(planner, "share_mutable_buffers", False) and len(methods) > 1:
        raise InputError(
            f"The buffer {buffer!r} does not start at zero, and with share_mutable_buffers=True loading any "
            f"of {methods} would reset it for the others. Export it as zeros, and set it in a method of "
            "its own."
        )


def repair_named_state(emitted: ExecutorchProgramManager, programs: Mapping[str, ExportedProgram]) -> bool:
    """Point each named buffer at its own first value. Return whether any pointed elsewhere.

    The emitter looks a named buffer's bytes up among the constants, and on a match uses the constant's index
    in the separate table of first values.
    """
    repaired = False
    for plan in emitted.executorch_program.execution_plan:
        for tensor in (value.val for value in plan.values if _is_named_state(value.val)):
            table = private.initial_values(emitted)
            first = _bytes_of(
                _first_value(programs[plan.name], tensor.extra_tensor_info.fully_qualified_name)
            )
            first_bytes = first.numpy().tobytes()
            if tensor.data_buffer_idx >= len(table) or table[tensor.data_buffer_idx].storage != first_bytes:
                tensor.data_buffer_idx = len(table)
                table.append(Buffer(first_bytes))
                repaired = True
    return repaired


def _is_named_state(value: object) -> bool:
    if not isinstance(value, Tensor) or value.allocation_info is None or value.data_buffer_idx == 0:
        return False
    info = value.extra_tensor_info
    return info is not None and bool(info.fully_qualified_name) and not info.location  # not in a .ptd


def _buffers(program: ExportedProgram) -> dict[str, Node]:
    names = program.graph_signature.inputs_to_buffers
    return {names[node.name]: node for node in placeholders(program.graph) if node.name in names}


def starts_at_zero(tensor: torch.Tensor) -> bool:
    return not _bytes_of(tensor).any()  # by bytes, since -0.0 is not what zeroed memory holds


def _first_value(program: ExportedProgram, name: str) -> torch.Tensor:
    return program.state_dict[name] if name in program.state_dict else program.constants[name]


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a buffer's bytes in the order that the file stores them."""
    tensor = tensor.detach()
    if tensor.is_contiguous(memory_format=torch.channels_last):
        tensor = tensor.permute(0, 2, 3, 1)
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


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
