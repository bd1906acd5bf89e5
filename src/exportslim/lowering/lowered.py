"""The result of lowering."""

import contextlib
import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from exportslim.backends.target import Target
from exportslim.errors import InputError
from exportslim.files import atomic_write
from exportslim.report import Report
from exportslim.spooling import Spool


@dataclass(frozen=True)
class Lowered:
    """A ``.pte`` for the stock runtime, and how it was made.

    Attributes:
        pte: The file. A large one waits on disk, and not in memory.
        ptds: The data files by name. There are none unless weights were tagged as external.
        edge_programs: Each method with its delegates, as it was emitted; for a backend's simulator.
    """

    pte: Spool = field(repr=False)
    ptds: Mapping[str, Spool] = field(repr=False)
    edge_programs: Mapping[str, ExportedProgram] = field(repr=False)
    report: Report
    target: Target
    disabled: frozenset[str]
    _etrecord: Any = field(default=None, repr=False)

    @functools.cached_property
    def buffer(self) -> bytes:
        """The bytes of the ``.pte``. They are read when first asked for, and kept for a runtime to use."""
        return bytes(self.pte)

    @functools.cached_property
    def data_files(self) -> Mapping[str, bytes]:
        """The bytes of each ``.ptd``, by name."""
        return {name: bytes(data) for name, data in self.ptds.items()}

    def get_etrecord(self) -> Any:
        """Return the ``ETRecord`` by which ExecuTorch's tools lead from a run back to the source."""
        if self._etrecord is None:
            raise InputError("No ETRecord was made. Pass generate_etrecord=True to lower.")
        return self._etrecord

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the ``.pte``, and any data files beside it. None is replaced until all are written."""
        beside = {Path(path).parent / name: data for name, data in self.ptds.items()}
        with contextlib.ExitStack() as files:
            for name, data in {Path(path): self.pte, **beside}.items():
                file = files.enter_context(atomic_write(name))
                data.write_to(file)
                file.flush()  # A full disk must show before any file is replaced.
