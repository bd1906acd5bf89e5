"""Every private API of ExecuTorch that lowering needs, each behind one function.

``tests/lowering/executorch/test_private.py`` notices when one of them changes.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, ExecutorchProgramManager
from executorch.exir._serialize._named_data_store import NamedDataStore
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


def serialized_files(emitted: ExecutorchProgramManager) -> tuple[Any, dict[str, Any]]:
    """Return the ``.pte`` and each data file by its tag, as they were emitted. Each is a ``Cord``."""
    return emitted._pte_data, emitted._tensor_data


def merged_named_data(outputs: Sequence[Any]) -> Any:
    """Return one ``NamedDataStoreOutput`` with the weights of several."""
    store = NamedDataStore()
    for output in outputs:
        store.merge_named_data_store(output)
    return store.get_named_data_store_output()


def serialize_again(
    emitted: ExecutorchProgramManager, config: ExecutorchBackendConfig, replaced: Mapping[str, bytes]
) -> tuple[Any, dict[str, Any]]:
    """Return the files with the edits made since they were emitted, and with other named data."""
    store = emitted._named_data
    if replaced:
        by_index = {store.pte_data[key].buffer_index: data for key, data in replaced.items()}
        buffers, entries = list(store.buffers), dict(store.pte_data)
        # The new bytes are added, since a data file may hold the old ones too.
        added = {index: len(buffers) + offset for offset, index in enumerate(by_index)}
        for key in replaced:
            entries[key] = replace(entries[key], buffer_index=added[entries[key].buffer_index])
        store = replace(store, buffers=[*buffers, *by_index.values()], pte_data=entries)
    return serialize_for_executorch(emitted._emitter_output, config, emitted._data_serializer, store)


def replace_constants(emitted: ExecutorchProgramManager, replacements: Mapping[bytes, Any]) -> None:
    """Give other bytes to each constant that has one of these, whichever file it goes to."""
    output, sizes = emitted._emitter_output, set(map(len, replacements))

    def replaced(data: bytes) -> Any:
        return replacements.get(data, data) if len(data) in sizes else data

    for buffer in (*output.program.constant_buffer, *(output.mutable_data or ())):
        buffer.storage = replaced(buffer.storage)
    output.external_constant_buffer[:] = map(replaced, output.external_constant_buffer)


def initial_values(emitted: ExecutorchProgramManager) -> list[Buffer]:
    """Return the table of written tensors' first values, to edit. Its first entry is reserved."""
    output = emitted._emitter_output
    output.mutable_data = output.mutable_data or [Buffer(b"")]
    return output.mutable_data
