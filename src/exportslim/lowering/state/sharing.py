"""State as the runtime needs it: in buffers, under one name in all methods, and in memory that they share."""

import warnings
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace

import torch
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec, TensorArgument

from exportslim.analysis.aliases import written_state
from exportslim.errors import LoweringWarning
from exportslim.graph import private
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import output_node, placeholders, returned
from exportslim.graph.signature import is_plain
from exportslim.lowering.state.first_values import starts_at_zero

_MAY_BE_STATE = (InputKind.BUFFER, InputKind.CONSTANT_TENSOR)  # a buffer's name goes first


def with_state_in_buffers(methods: Mapping[str, ExportedProgram]) -> dict[str, ExportedProgram]:
    """Return methods in which each written tensor is a buffer, with one name.

    Export lifts a tensor that a model reaches by a plain attribute as a constant, even if it is written and
    is registered as a buffer too. And two wrappers of one model give its buffers two names.
    """
    written = set()
    for program in methods.values():
        names = written_state(program)
        written |= {_identity(tensor) for spec, tensor in _tensors(program) if spec.target in names}
    names_by_tensor: dict[Hashable, str] = {}
    for kind in _MAY_BE_STATE:
        for spec, tensor in (each for program in methods.values() for each in _tensors(program)):
            if spec.kind is kind and _identity(tensor) in written:
                names_by_tensor.setdefault(_identity(tensor), str(spec.target))
    return {name: _with_names(program, names_by_tensor) for name, program in methods.items()}


def _with_names(program: ExportedProgram, names: Mapping[Hashable, str]) -> ExportedProgram:
    state = {spec.arg.name: names[key] for spec, x in _tensors(program) if (key := _identity(x)) in names}
    specs = [spec for spec in program.graph_signature.input_specs if spec.arg.name in state]
    if all(spec.kind is InputKind.BUFFER and spec.target == state[spec.arg.name] for spec in specs):
        return program
    editor = Editor(program)
    assert editor.signature
    for name in dict.fromkeys(state.values()):
        editor.signature.merge_as_buffer(
            [x for x in editor.signature.specs if state.get(x.name) == name], name
        )
    return editor.finish_program()


def with_state_shared(
    config: ExecutorchBackendConfig, programs: Mapping[str, ExportedProgram]
) -> ExecutorchBackendConfig:
    """Unless the user chose a memory planner, put the written buffers of all methods in one arena."""
    if len(programs) < 2 or config.memory_planning_pass is not ExecutorchBackendConfig().memory_planning_pass:
        return config
    written = _written_by_any(programs)
    for name in sorted(written):
        held = {
            method: x
            for method, each in programs.items()
            for spec, x in _tensors(each)
            if spec.target == name
        }
        if len({(x.shape, x.dtype) for x in held.values()}) > 1:
            problem = "has another shape or dtype in each. Give different buffers different names"
        elif len(held) > 1 and not all(map(starts_at_zero, held.values())):
            problem = "does not start at zero, so loading one would reset it for the rest. Export it as zeros"
        else:
            continue
        message = f"The methods {sorted(held)} do not share their state: the buffer {name!r} {problem}."
        warnings.warn(message, LoweringWarning, stacklevel=2)
        return config
    if not written:
        return config
    return replace(config, memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=True))


def declare_shared_state(programs: Mapping[str, ExportedProgram], config: ExecutorchBackendConfig) -> None:
    """Have a method that only reads a shared buffer return it as its own new value, which costs nothing.

    ExecuTorch would take the buffer for a constant, store its zeros, and reset it on loading that method.
    """
    if not getattr(config.memory_planning_pass, "share_mutable_buffers", False):
        return
    written = _written_by_any(programs)
    for program in programs.values():
        signature, output = program.graph_signature, output_node(program.graph)
        only_read = written - set(signature.buffers_to_mutate.values())
        for node in placeholders(program.graph):
            if (name := signature.inputs_to_buffers.get(node.name)) in only_read:
                signature.output_specs.insert(
                    0, OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(node.name), name)
                )
                output.args = ((node, *returned(program.graph)),)
        program.graph_module.recompile()


def _written_by_any(programs: Mapping[str, ExportedProgram]) -> set[str]:
    return {name for each in programs.values() for name in each.graph_signature.buffers_to_mutate.values()}


def _tensors(program: ExportedProgram) -> Iterator[tuple[InputSpec, torch.Tensor]]:
    stored = {**program.state_dict, **program.constants}
    for spec in program.graph_signature.input_specs:
        if spec.kind in _MAY_BE_STATE and is_plain(tensor := stored[str(spec.target)]) and tensor.numel():
            yield spec, tensor


def _identity(tensor: torch.Tensor) -> Hashable:
    return private.storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
