"""Deciding which buffers the methods of a model share."""

from collections.abc import Mapping

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument

from exportslim.errors import InputError
from exportslim.graph.nodes import output_node, placeholders, returned
from exportslim.graph.origins import identity_of
from exportslim.graph.signature import fingerprint_of
from exportslim.lowering.state.names import Methods, tensors_by_name


def ambiguous_names(methods: Methods) -> dict[str, list[str]]:
    """Return the written names that stand for different tensors, each with the methods that use it."""
    return {name: list(held) for name, held in tensors_by_name(methods).items() if _count(held) > 1}


def check_names_are_unambiguous(methods: Methods) -> None:
    for name, users in ambiguous_names(methods).items():
        raise InputError(
            f"The methods {users} each have a buffer {name!r}, but it is not one tensor in all. To share "
            "it, export them from one model, or share by name: give backend_config a "
            "MemoryPlanningPass(share_mutable_buffers=True). To keep the buffers apart, rename them."
        )


def check_can_share_by_name(methods: Methods) -> None:
    for name, held in tensors_by_name(methods).items():
        if _count(held) > 1 and len(set(map(fingerprint_of, held.values()))) > 1:
            raise InputError(
                f"The methods {list(held)} cannot share the buffer {name!r}, since its shape, dtype or first "
                "value differs among them. Export them from one model, or give the buffers different names."
            )


def check_nothing_needs_sharing(methods: Methods) -> None:
    """Refuse methods that use one tensor, under a memory planner that would give each a copy of its own."""
    for name, held in tensors_by_name(methods).items():
        if _count(held) < len(held):
            raise InputError(
                f"The methods {list(held)} share the buffer {name!r}, but this memory_planning_pass would "
                "give each its own. Pass one MemoryPlanningPass for all, with share_mutable_buffers=True."
            )


def warning_of_loaders(shared: Mapping[str, list[str]]) -> str:
    name, methods = next(iter(shared.items()))
    return (
        f"The methods {methods} share the buffer {name!r}, so the file loads only where methods share their "
        "planned memory: in Python's Program.load_method, and in a C++ Module with share_memory_arenas. "
        "The Module of Android and iOS and the LLM runner cannot, and fail to load it. For those, export one "
        "method that does the work of all."
    )


def declare_as_written(programs: Mapping[str, ExportedProgram]) -> None:
    """Have a method that only reads a shared buffer return it as its own new value, which costs nothing.

    ExecuTorch would take the buffer for a constant, store it, and reset it on loading that method.
    """
    written = {name for each in programs.values() for name in each.graph_signature.buffers_to_mutate.values()}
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


def _count(held: Mapping[str, torch.Tensor]) -> int:
    return len(set(map(identity_of, held.values())))
