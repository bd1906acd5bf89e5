"""The private API of ExecuTorch that verification needs. A test on the runtime notices a change."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any


def load_module(pte: bytes, data: bytes | None) -> Any:
    """Return the ``Module`` that apps use, with its defaults. The caller must keep both buffers alive."""
    from executorch.extension.pybindings import portable_lib

    return portable_lib._load_for_executorch_from_buffer(pte, data)


def load_program(pte: bytes, **options: Any) -> Any:
    """Return a program whose methods share arenas. Unlike the public class, it can load a method twice."""
    from executorch.extension.pybindings import portable_lib

    checks = portable_lib.Verification.InternalConsistency
    return portable_lib._load_program_from_buffer(pte, program_verification=checks, **options)


def merged_data(files: Sequence[bytes]) -> bytes:
    """Return one ``.ptd`` with the entries of all, since the runtime's Python API takes only one."""
    if len(files) == 1:
        return files[0]
    from executorch.exir._serialize._cord import Cord
    from executorch.exir._serialize.data_serializer import DataPayload
    from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer

    serializer, entries = FlatTensorSerializer(), {}
    buffers: list[bytes] = []
    for file in files:
        payload = serializer.deserialize(Cord(file))
        for key, entry in payload.named_data.items():
            entries[key] = replace(entry, buffer_index=entry.buffer_index + len(buffers))
        buffers += payload.buffers
    return bytes(serializer.serialize(DataPayload(buffers, entries)))
