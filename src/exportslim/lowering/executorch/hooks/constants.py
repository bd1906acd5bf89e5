"""Emitting large constants without a copy of each.

The emitter copies a constant's storage into ``bytes``. Here it gets the storage's digest to copy, by which it
still finds equal constants. Each digest is then replaced by bytes that are read when the file is written.
"""

import hashlib
from dataclasses import replace
from typing import Any

import torch
from executorch.exir import ExecutorchBackendConfig, ExecutorchProgramManager, memory
from executorch.exir.tensor import TensorSpec
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from exportslim.backends.private import deferred_bytes
from exportslim.graph.nodes import placeholders
from exportslim.lowering.executorch import private
from exportslim.lowering.state.first_values import STORED
from exportslim.spooling import bytes_of_storage

_LARGE = 1 << 20  # A smaller constant is not worth serializing the program a second time.


class DeferredConstants:
    def __init__(self) -> None:
        self._by_digest: dict[bytes, Any] = {}

    def hook(self, config: ExecutorchBackendConfig) -> ExecutorchBackendConfig:
        def convert_then_defer(module: GraphModule) -> PassResult:
            result = config.to_out_var_pass(module)
            for node in filter(_can_be_deferred, placeholders(result.graph_module.graph)):
                node.meta["spec"] = _DigestSpec(node.meta["spec"], self._by_digest)
            return result

        return replace(config, to_out_var_pass=convert_then_defer)

    def restore(self, emitted: ExecutorchProgramManager) -> bool:
        """Put the bytes in the place of each digest, and return whether there was any."""
        if self._by_digest:
            private.replace_constants(emitted, self._by_digest)
        return bool(self._by_digest)


def _can_be_deferred(node: Node) -> bool:
    """A view or a result holds on to the constant's own description."""
    spec: Any = node.meta.get("spec")
    is_large = type(spec) is TensorSpec and spec.const and spec.nbytes() >= _LARGE
    is_shared = any(user.target is memory.view or user.op == "output" for user in node.users)
    return is_large and not is_shared and not node.meta.get(STORED)


class _DigestSpec(TensorSpec):
    """Describes a constant as it is, until the emitter gives it a storage. That turns into its digest."""

    def __init__(self, spec: TensorSpec, by_digest: dict[bytes, Any]):
        self.__dict__.update(vars(spec))
        self._by_digest = by_digest
        self._digest: torch.UntypedStorage | None = None

    @property
    def storage(self) -> torch.UntypedStorage | None:
        return self._digest

    @storage.setter
    def storage(self, storage: torch.UntypedStorage) -> None:
        data = bytes_of_storage(storage)
        assert len(data) == super().nbytes(), "the constant is not of the size that the graph says"
        digest = hashlib.sha256(data).digest()
        self._by_digest[digest] = deferred_bytes(lambda: [data], len(data), digest)
        self._digest = torch.tensor(list(digest), dtype=torch.uint8).untyped_storage()

    def nbytes(self) -> int:
        return super().nbytes() if self._digest is None else self._digest.nbytes()
