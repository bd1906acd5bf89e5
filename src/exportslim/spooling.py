"""Keeping large data in temporary files, whose pages the system can drop when memory is short.

The files have no name, so nothing is left of them however the process ends.
"""

import contextlib
import io
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy
import torch

from exportslim.errors import InputError

LARGE = 1 << 25  # Fewer bytes than this stay in memory.
WORTH_A_FILE = 1 << 18  # the bytes of one tensor, in a model that is large

_DESCRIPTORS = "/dev/fd"  # Here a file without a name has a path, except on Windows.
_ON_DISK = "/var/tmp"  # Many systems keep /tmp in memory.


class Spool:
    """Bytes that are written once, and then only read.

    Args:
        write: Writes the ``size`` bytes to the file that it is given.
        edit: Changes some of them afterwards.

    Attributes:
        path: Where a library in this process can open them, if they are in a file.
    """

    def __init__(
        self,
        size: int,
        write: Callable[[BinaryIO], object],
        edit: Callable[[memoryview], object] | None = None,
    ):
        self.path: str | None = None
        self._data: bytes | mmap.mmap
        if size < LARGE or not os.path.isdir(_DESCRIPTORS):
            write(memory := io.BytesIO())
            if edit:
                edit(memory.getbuffer())
            self._data = memory.getvalue()
            return
        with _temporary_file(size) as file:
            write(file)
            file.flush()
            self._data, descriptor = mmap.mmap(file.fileno(), size), os.dup(file.fileno())
        weakref.finalize(self, os.close, descriptor)
        self.path = f"{_DESCRIPTORS}/{descriptor}"
        if edit:
            edit(memoryview(self._data))

    @classmethod
    def of(cls, data: bytes) -> "Spool":
        return cls(len(data), lambda file: file.write(data))

    def __len__(self) -> int:
        return len(self._data)

    def __bytes__(self) -> bytes:
        return bytes(self._data)

    def __reduce__(self) -> tuple[Callable[[bytes], "Spool"], tuple[bytes]]:
        return Spool.of, (bytes(self),)

    def write_to(self, file: BinaryIO) -> None:
        file.write(self._data)


def spooled(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's equal that is mapped from a temporary file. A write to it changes only memory."""
    storage = tensor.untyped_storage()
    is_mapped = not storage.resizable()
    if is_mapped or not storage.nbytes() or not os.path.isdir(_DESCRIPTORS):
        return tensor
    with _temporary_file(storage.nbytes()) as file:
        file.write(bytes_of_storage(storage))
        file.flush()
        mapped: Any = torch.UntypedStorage.from_file(
            f"{_DESCRIPTORS}/{file.fileno()}", False, storage.nbytes()
        )
    empty = torch.empty(0, dtype=tensor.dtype)
    return empty.set_(mapped, tensor.storage_offset(), tensor.shape, tensor.stride())


def spooled_zeros(*shape: int) -> torch.Tensor:
    """Return float32 zeros that are mapped from a temporary file, to which writes go too."""
    zeros = torch.zeros(shape)
    if not zeros.numel() or not os.path.isdir(_DESCRIPTORS):
        return zeros
    with _temporary_file(zeros.nbytes) as file:
        file.write(bytes_of_storage(zeros.untyped_storage()))  # A full disk must show now.
        file.flush()
        return torch.from_file(f"{_DESCRIPTORS}/{file.fileno()}", True, zeros.numel()).view(shape)


def bytes_of_storage(storage: torch.UntypedStorage) -> memoryview:
    """Return a view of the bytes. It goes by DLPack, since ``numpy()`` would forbid resizing for good."""
    return numpy.from_dlpack(torch.empty(0, dtype=torch.uint8).set_(storage)).data


def temporary_folder() -> str:
    """Return the folder for large temporary files."""
    is_default = "TMPDIR" not in os.environ and os.access(_ON_DISK, os.W_OK)
    return _ON_DISK if is_default else tempfile.gettempdir()


@contextlib.contextmanager
def _temporary_file(size: int) -> Iterator[BinaryIO]:
    folder = temporary_folder()
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            yield file
    except OSError as error:
        raise InputError(
            f"Cannot write a temporary file of {size / 1e6:,.0f} MB in {folder}: {error.strerror or error}. "
            "Set TMPDIR to a folder that has room."
        ) from error
