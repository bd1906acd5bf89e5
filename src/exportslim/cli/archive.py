"""Reading and writing a ``.pt2``, with torch's errors put in the user's terms."""

import contextlib
import importlib
import io
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

import torch
from torch.export import ExportedProgram

from exportslim.cli import private
from exportslim.errors import InputError, causes_of, summary_of
from exportslim.files import atomic_write
from exportslim.spooling import LARGE

# Operators that torch's own quantization flow puts in a program, and the modules that register them.
_KNOWN_NAMESPACES = {"quantized_decomposed": "torch.ao.quantization.fx._decomposed"}
_UNKNOWN_OPERATOR = re.compile(r"failed to resolve torch\.ops\.((\w+)\.[\w.]*\w)")
_UNKNOWN_TYPE = re.compile(r"Deserializing (\S+) in pytree")
# torch fills in the extra files only if the dict that it is given is not empty.
_PLACEHOLDER = ""


@dataclass(frozen=True)
class Archive:
    program: ExportedProgram
    extra_files: dict[str, str]

    def save(self, path: Path) -> None:
        """Write the archive. torch's writer aborts the process if a write raises, so none may.

        Errors are held back until it has finished. It runs in another thread, which Ctrl-C does not reach.
        """
        with atomic_write(path) as file, ThreadPoolExecutor(1) as thread, _ErrorHolder(file) as holder:
            sink = cast(BinaryIO, holder)
            saving = thread.submit(torch.export.save, self.program, sink, extra_files=self.extra_files)
            if error := saving.exception():
                raise InputError(f"torch cannot save the result to {path}: {summary_of(error)}.") from error
            if holder.error:
                raise holder.error


class _ErrorHolder(io.RawIOBase):
    """A file that keeps its first error in ``error``, and drops what is written after that or once closed."""

    def __init__(self, file: BinaryIO):
        self._file = file
        self.error: Exception | None = None

    def write(self, data: Any) -> int:
        if not (self.error or self.closed):
            try:
                self._file.write(data)
            except Exception as error:
                self.error = error
        return len(data)

    def seek(self, *_: int) -> int:
        return 0  # torch writes from start to end, and only rewinds afterwards.

    def writable(self) -> bool:
        return True

    seekable = writable


def load(path: Path, imports: Sequence[str] = ()) -> Archive:
    for name in imports:
        _import(name)
    extra_files = {_PLACEHOLDER: ""}
    with _logged_errors() as logged:
        try:
            with path.open("rb") as file:  # by name, torch would mind the suffix
                if path.stat().st_size >= LARGE and (mapped := private.load_mapped(file, path)):
                    return Archive(*mapped)
                file.seek(0)
                program = torch.export.load(file, extra_files=extra_files)
        except Exception as error:
            causes = list(causes_of(logged[0] if logged else error))
            if (home := _known_home(causes)) and home not in imports:
                return load(path, [home])
            raise InputError(f"{path} {_explain(causes)}") from causes[0]
    del extra_files[_PLACEHOLDER]
    return Archive(program, extra_files)


def _import(name: str) -> None:
    """Import a module or a file. Like ``python -m``, this looks in the working folder too."""
    file = Path(name) if name.endswith(".py") else None
    folder = os.path.abspath(file.parent if file else os.curdir)
    if folder not in sys.path:
        sys.path.insert(0 if file else len(sys.path), folder)
    try:
        importlib.import_module(file.stem if file else name)
    except Exception as error:
        raise InputError(
            f"Cannot import {name}: {summary_of(error)}. "
            "Give --import an installed module, or a .py file, that imports without error."
        ) from error


@contextlib.contextmanager
def _logged_errors() -> Iterator[list[BaseException]]:
    """Collect the errors that ``torch.export.load`` logs, since the one that it raises is vague."""
    errors: list[BaseException] = []

    def keep_back(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            errors.append(record.exc_info[1])
        return not record.exc_info

    logger = logging.getLogger("torch.export")
    logger.addFilter(keep_back)
    try:
        yield errors
    finally:
        logger.removeFilter(keep_back)


def _search(pattern: re.Pattern[str], causes: Sequence[BaseException]) -> re.Match[str] | None:
    return pattern.search("\n".join(map(str, causes)))


def _known_home(causes: Sequence[BaseException]) -> str | None:
    operator = _search(_UNKNOWN_OPERATOR, causes)
    return _KNOWN_NAMESPACES.get(operator[2]) if operator else None


def _explain(causes: Sequence[BaseException]) -> str:
    if operator := _search(_UNKNOWN_OPERATOR, causes):
        if operator[2] == "aten":
            return f"uses {operator[1]}, which torch {torch.__version__} lacks. Use the torch that saved it."
        return (
            f"uses the operator {operator[1]}, which is not registered. Name its module with --import MODULE."
        )
    if kind := _search(_UNKNOWN_TYPE, causes):
        home = kind[1].rpartition(".")[0] or "MODULE"
        return f"takes or returns {kind[1]}, which is not registered. Name its module: --import {home}"
    return (
        f"cannot be loaded by torch {torch.__version__}: {summary_of(causes[-1])}. "
        "It is damaged, or from a newer torch. Export and save it again with this one."
    )
