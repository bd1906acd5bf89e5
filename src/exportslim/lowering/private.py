"""Every private ExecuTorch API that lowering needs, each behind one function.

``tests/lowering/test_private.py`` notices when one of them changes.
"""

from executorch.exir import ExecutorchBackendConfig, ExecutorchProgramManager
from executorch.exir._serialize._serialize import serialize_for_executorch


def serialize_again(emitted: ExecutorchProgramManager, config: ExecutorchBackendConfig) -> bytes:
    """The ``.pte``, with the edits made to ``emitted.executorch_program`` since it was emitted."""
    pte, _ = serialize_for_executorch(
        emitted._emitter_output, config, emitted._data_serializer, emitted._named_data
    )
    return bytes(pte)


def external_data(emitted: ExecutorchProgramManager) -> dict[str, bytes]:
    """The weights that the configuration keeps out of the ``.pte``, by the name of their file."""
    return {f"{tag.removesuffix('.ptd')}.ptd": bytes(data) for tag, data in emitted._tensor_data.items()}
