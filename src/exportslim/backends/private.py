"""The private API of ExecuTorch that both the backends and lowering need, each behind one function."""

import functools
import hashlib
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

Blocks = Callable[[], Iterable[bytes | memoryview]]

WORTH_DEFERRING = 1 << 16  # bytes


def deferred_bytes(blocks: Blocks, size: int, digest: bytes) -> Any:
    """Return what ExecuTorch's serializer takes in place of bytes, and reads only as it writes the file.

    ExecuTorch 1.4 takes nothing but bytes, and so gets them.

    Args:
        digest: The SHA-256 of the bytes, by which the serializer finds equal ones.
    """
    kind = _deferred_type()
    return kind(blocks, size, digest) if kind else b"".join(blocks())


def digest_of(data: Any) -> bytes:
    """Return the SHA-256 of bytes, which may be deferred."""
    return hashlib.sha256(data).digest() if isinstance(data, bytes) else data.sha256()


@functools.cache
def _deferred_type() -> type | None:
    from executorch.exir._serialize import _cord

    if not hasattr(_cord, "FileBackedData"):
        return None

    class Deferred(_cord.FileBackedData):
        def __init__(self, blocks: Blocks, size: int, digest: bytes):
            self._blocks, self._size, self._digest = blocks, size, digest

        def __len__(self) -> int:
            return self._size

        def __deepcopy__(self, memo: object) -> "Deferred":
            return self

        def sha256(self) -> bytes:
            return self._digest

        def prefix(self, size: int) -> bytes:
            return self._digest[:size]  # The serializer only sorts the candidates for equality by it.

        def to_bytes(self) -> bytes:
            return b"".join(self._blocks())

        def write_to_file(self, file: BinaryIO) -> None:
            file.writelines(self._blocks())

        def close(self) -> None:
            """There is no file to remove."""

    return Deferred
