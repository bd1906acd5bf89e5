"""The private API of ExecuTorch that verification needs. A test on the runtime notices a change."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from exportslim.spooling import Spool


def load_module(pte: bytes | str, data: bytes | str | None) -> Any:
    """Return the ``Module`` that apps use, with its defaults.

    It takes paths, whose files it maps, or bytes, which the caller must keep alive.
    """
    from executorch.extension.pybindings import portable_lib

    if isinstance(pte, str):
        return portable_lib._load_for_executorch(pte, data)
    return portable_lib._load_for_executorch_from_buffer(pte, data)


def load_program(pte: bytes | str, **options: Any) -> Any:
    """Return a program whose methods share arenas. Unlike the public class, it can load a method twice."""
    from executorch.extension.pybindings import portable_lib

    load = portable_lib._load_program if isinstance(pte, str) else portable_lib._load_program_from_buffer
    return load(pte, program_verification=portable_lib.Verification.InternalConsistency, **options)


def merged_data(files: Sequence[Spool]) -> Spool:
    """Return one ``.ptd`` with the entries of all."""
    from executorch.exir._serialize._cord import Cord
    from executorch.exir._serialize.data_serializer import DataPayload
    from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer

    serializer, entries = FlatTensorSerializer(), {}
    buffers: list[bytes] = []
    for file in files:
        payload = serializer.deserialize(Cord(bytes(file)))
        for key, entry in payload.named_data.items():
            entries[key] = replace(entry, buffer_index=entry.buffer_index + len(buffers))
        buffers += payload.buffers
    merged = serializer.serialize(DataPayload(buffers, entries))
    return Spool(len(merged), merged.write_to_file)
