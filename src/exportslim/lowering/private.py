"""Every private ExecuTorch API that lowering needs, each behind one function.

``tests/lowering/test_private.py`` notices when one of them changes.
"""

from typing import Any

from executorch.exir import ExecutorchBackendConfig, ExecutorchProgramManager
from executorch.exir._serialize._serialize import serialize_for_executorch
from torch.export import ExportedProgram

from exportslim.graph.nodes import tensors_of
from exportslim.graph.private import fake_mode_of


def serialize_again(emitted: ExecutorchProgramManager, config: ExecutorchBackendConfig) -> bytes:
    """The ``.pte``, with the edits made to ``emitted.executorch_program`` since it was emitted."""
    pte, _ = serialize_for_executorch(
        emitted._emitter_output, config, emitted._data_serializer, emitted._named_data
    )
    return bytes(pte)


def external_data(emitted: ExecutorchProgramManager) -> dict[str, bytes]:
    """The weights that the configuration keeps out of the ``.pte``, by the name of their file."""
    return {f"{tag.removesuffix('.ptd')}.ptd": bytes(data) for tag, data in emitted._tensor_data.items()}


class TracedInTurn(dict[str, ExportedProgram]):
    """Methods that share a shape environment, for ``to_edge`` to go through one by one.

    ExecuTorch 1.4's passes leave a symbol unbound for each ``item``, and the next method's trace fails on it.
    """

    def items(self) -> Any:
        for name, program in super().items():
            values = [value for node in program.graph.nodes for value in tensors_of(node)]
            if shape_env := fake_mode_of(values).shape_env:
                shape_env.pending_fresh_unbacked_symbols.clear()
            yield name, program
