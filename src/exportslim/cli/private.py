"""The private API of torch that the command needs. A test notices when it changes."""

import struct
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive import _package, constants

_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the name and of the extra field.
_ALIGNMENT = 16


def load_mapped(file: BinaryIO, path: Path) -> tuple[ExportedProgram, dict[str, str]] | None:
    """Return what ``torch.export.load`` gives, and the extra files, with the tensors mapped from the file.

    Return None for any other format than the one that this torch writes.
    """
    if not zipfile.is_zipfile(file):
        return None
    with zipfile.ZipFile(file) as archive:
        records = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        version = records.get(constants.ARCHIVE_VERSION_PATH)
        is_current = version and archive.read(version).decode() == constants.ARCHIVE_VERSION_VALUE
    if not is_current or constants.MODELS_FILENAME_FORMAT.format("model") not in records:
        return None
    starts = {name: _start_of(each, file) for name, each in records.items() if not each.compress_type}
    file.seek(0)
    reader = _package.PT2ArchiveReader(file)
    reader.archive_file = _MappingReader(reader.archive_file, path, starts)  # type: ignore[assignment]
    names = reader.get_file_names()
    return _package._load_exported_programs(reader, names, None)["model"], _package._load_extra_files(
        reader, names
    )


def _start_of(record: zipfile.ZipInfo, file: BinaryIO) -> int:
    file.seek(record.header_offset)
    return (
        record.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
    )


class _MappingReader:
    """Stands in for torch's reader of archives. A write to one of its tensors changes only memory."""

    def __init__(self, reader: Any, path: Path, starts: dict[str, int]):
        self._reader, self._starts = reader, starts
        self._mapped = torch.UntypedStorage.from_file(str(path), False, path.stat().st_size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def get_storage_from_record(self, name: str, count: int, dtype: torch.dtype) -> torch.Tensor:
        start, size = self._starts.get(name), count * dtype.itemsize
        if start is None or start % _ALIGNMENT or start + size > self._mapped.nbytes():
            return self._reader.get_storage_from_record(name, count, dtype)
        return torch.empty(0, dtype=dtype).set_(self._mapped[start : start + size])
