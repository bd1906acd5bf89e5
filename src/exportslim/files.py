"""Writing a file so that a failure, or Ctrl-C, leaves the old one as it was."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from exportslim.errors import InputError


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of ``path`` once the block has ended without an error."""
    destination = Path(os.path.realpath(path))  # write through a symbolic link, as ``open`` does
    draft = destination.parent / f".exportslim-{secrets.token_hex(8)}"
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(destination)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Name a file in a folder that exists, is writable and has room."
        ) from error
    finally:
        if os.path.lexists(draft):
            draft.unlink()
