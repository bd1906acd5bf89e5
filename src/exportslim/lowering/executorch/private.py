"""Every private API of ExecuTorch that lowering needs, each behind one function.

``tests/lowering/executorch/test_private.py`` notices when one of them changes.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, ExecutorchProgramManager
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir._serialize._serialize import serialize_for_executorch
from executorch.exir.program._program import (
    _gen_edge_manager_for_partitioners,
    _generate_edge_program,
    lift_constant_tensor_pass,
)
from executorch.exir.schema import Buffer, Program
from executorch.exir.tracer import _default_decomposition_table
from torch.export import ExportedProgram

from exportslim.graph.private import is_composite


def decomposed_edge_program(
    program: ExportedProgram, config: EdgeCompileConfig, partitioners: Sequence[Any]
) -> ExportedProgram:
    """Return a program in the edge dialect, decomposed but for the calls that the partitioners want whole."""
    by_method = {"forward": list(partitioners)}
    return _gen_edge_manager_for_partitioners(
        by_method, {"forward": program}, config, None
    ).exported_program()


def with_tensors_lifted(program: ExportedProgram) -> ExportedProgram:
    """Make inputs of the tensors that a pass attached to the graph. It edits the program."""
    return lift_constant_tensor_pass(program)


def parsed(pte: bytes) -> Program:
    return deserialize_pte_binary(pte).program


def edge_program(program: ExportedProgram, config: EdgeCompileConfig) -> ExportedProgram:
    """Return a functional program that needs no decomposition in the edge dialect. It edits the program."""
    return _generate_edge_program(config, program)


def unchecked_compile_config(like: EdgeCompileConfig | None = None) -> EdgeCompileConfig:
    """Return a configuration without ExecuTorch's check, which refuses all but Core ATen."""
    return replace(like or EdgeCompileConfig(), _check_ir_validity=False)


def is_decomposed(operator: Any) -> bool:
    """Whether ExecuTorch decomposes an operator on the way to the edge dialect."""
    return operator in _decomposed_operators() or is_composite(operator)


@functools.cache
def _decomposed_operators() -> frozenset[Any]:
    return frozenset(_default_decomposition_table().keys())


def named_data(emitted: ExecutorchProgramManager) -> dict[str, Any]:
    """Return the bytes that delegates look up in the ``.pte``, by key."""
    store = emitted._named_data
    return {key: store.buffers[entry.buffer_index] for key, entry in store.pte_data.items()} if store else {}


def serialize_again(
    emitted: ExecutorchProgramManager, config: ExecutorchBackendConfig, replaced: Mapping[str, bytes]
) -> Any:
    """Return the ``.pte`` as a ``Cord``, with the edits made since it was emitted and other named data."""
    store = emitted._named_data
    if replaced:
        by_index = {store.pte_data[key].buffer_index: data for key, data in replaced.items()}
        store = replace(store, buffers=[by_index.get(i, data) for i, data in enumerate(store.buffers)])
    return serialize_for_executorch(emitted._emitter_output, config, emitted._data_serializer, store)[0]


def initial_values(emitted: ExecutorchProgramManager) -> list[Buffer]:
    """Return the table of written tensors' first values, to edit. Its first entry is reserved."""
    output = emitted._emitter_output
    output.mutable_data = output.mutable_data or [Buffer(b"")]
    return output.mutable_data


def external_data(emitted: ExecutorchProgramManager) -> dict[str, bytes]:
    """The weights that the configuration keeps out of the ``.pte``, by the name of their file."""
    return {f"{tag.removesuffix('.ptd')}.ptd": bytes(data) for tag, data in emitted._tensor_data.items()}
