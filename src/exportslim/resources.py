"""The memory and the disk of this machine, and refusing at its start work that cannot fit them.

Each need is a lower bound, so that nothing is refused that could have finished.
"""

import ctypes
import platform
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch.export import ExportedProgram

from exportslim.errors import InputError
from exportslim.graph.nodes import placeholders
from exportslim.graph.private import storage_id
from exportslim.graph.signature import is_plain
from exportslim.report import units
from exportslim.spooling import LARGE, temporary_folder

_PROCESS, _SYSTEM, _GROUPS = Path("/proc/self"), Path("/proc/meminfo"), Path("/sys/fs/cgroup")
_LIMITS = {"Max address space": "VmSize", "Max data size": "VmData"}


def require_memory(needed: float, doing: str, advice: str) -> None:
    """Raise ``InputError`` if the process cannot get this many more bytes."""
    if needed >= LARGE and (free := available_memory()) is not None and needed > free:
        raise InputError(
            f"{doing} needs at least {units.size(needed)} of memory, and {units.size(free)} is available. "
            f"{advice}"
        )


def require_disk_for(programs: Iterable[ExportedProgram]) -> None:
    """Raise ``InputError`` if the folder for temporary files has no room for a file with these weights."""
    sizes = {storage_id(x): x.nbytes / (2 if x.dtype == torch.int8 else 1) for x in _weights_read(programs)}
    needed, folder = sum(sizes.values()), temporary_folder()
    if needed >= LARGE and needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"Lowering needs about {units.size(needed)} for a temporary file, and {folder} has "
            f"{units.size(free)} free. Make room, or set TMPDIR to another folder."
        )


def release_freed_memory() -> None:
    """Return freed pages to the system. Glibc keeps those of tensors up to 32 MB, which add up."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def available_memory() -> int | None:
    """Return the bytes that the process can still get, with swap, or None where the system does not say.

    Only Linux does. The other systems grow their swap as they need it.
    """
    if not _SYSTEM.exists():
        return None
    system, process = _figures(_SYSTEM, 1024), _figures(_PROCESS / "status", 1024)
    swap = system.get("SwapFree", 0)
    room = [free + swap for free in (system.get("MemAvailable"), *_room_in_groups()) if free is not None]
    for line in (_PROCESS / "limits").read_text().splitlines():
        for name, used in _LIMITS.items():
            if line.startswith(name) and (limit := line.removeprefix(name).split()[0]).isdigit():
                room.append(int(limit) - process.get(used, 0))
    return max(min(room), 0) if room else None


def _room_in_groups() -> Iterator[int]:
    """Yield what each control group around the process, such as a container's, has left."""
    lines = (_PROCESS / "cgroup").read_text().splitlines() if (_PROCESS / "cgroup").exists() else []
    for own in (Path(line.removeprefix("0::/")) for line in lines if line.startswith("0::/")):
        for group in (_GROUPS / each for each in (own, *own.parents)):
            if (group / "memory.max").exists() and (
                limit := (group / "memory.max").read_text().strip()
            ).isdigit():
                yield int(limit) - _figures(group / "memory.stat", 1).get("anon", 0)


def _figures(path: Path, unit: int) -> dict[str, int]:
    lines = (line.split() for line in path.read_text().splitlines())
    return {words[0].rstrip(":"): int(words[1]) * unit for words in lines if words[1:] and words[1].isdigit()}


def _weights_read(programs: Iterable[ExportedProgram]) -> Iterator[torch.Tensor]:
    """Yield the parameters and constants. A buffer may be a cache, whose zeros the file leaves out."""
    for program in programs:
        stored, buffers = {**program.state_dict, **program.constants}, set(program.graph_signature.buffers)
        for node, spec in zip(placeholders(program.graph), program.graph_signature.input_specs, strict=True):
            if node.users and spec.target not in buffers and is_plain(x := stored.get(spec.target or "")):
                assert isinstance(x, torch.Tensor)
                yield x
