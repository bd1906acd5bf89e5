"""Storing once a weight that both a delegate and a portable kernel read, such as a tied embedding.

Upstream fault: a delegate finds its weights in segments of their own, and a kernel in the constant segment,
so the serializer stores such a weight twice. The runtime lets segments overlap. So the delegate's copy is
written as a stub, and its segment is then pointed at the kernel's copy.
"""

import struct
from hashlib import sha256

from executorch.exir import ExecutorchBackendConfig, ExecutorchProgramManager
from flatbuffers.table import Table

from exportslim.backends.private import digest_of
from exportslim.lowering.executorch import private
from exportslim.spooling import Spool

_STUB = b"\0"  # not empty, since a flatbuffer leaves out a field that is zero

# The places of fields in their tables, from ExecuTorch's program.fbs.
_SEGMENTS, _CONSTANT_SEGMENT, _NAMED_DATA = 12, 14, 18  # of Program
_OFFSET, _SIZE = 4, 6  # of DataSegment
_KEY, _NAMED_SEGMENT = 4, 6  # of NamedData
_OFFSETS = 6  # of SubsegmentOffsets
_SEGMENT_BASE = 24  # The place in the file's header that says where the segments start.


def serialized(
    emitted: ExecutorchProgramManager, config: ExecutorchBackendConfig, is_edited: bool
) -> tuple[Spool, dict[str, Spool]]:
    """Return the ``.pte``, and the data files by name.

    Args:
        is_edited: Whether the program was changed after it was emitted.
    """
    constants = [each.storage for each in emitted.executorch_program.constant_buffer]
    named = private.named_data(emitted)
    sizes = set(map(len, constants)).intersection(map(len, named.values()))
    indices = {digest_of(data): index for index, data in enumerate(constants) if len(data) in sizes}
    digests = {key: digest_of(data) for key, data in named.items() if len(data) in sizes}
    shared = {key: digest for key, digest in digests.items() if digest in indices}

    def share(pte: memoryview) -> None:
        for key, digest in shared.items():
            _point_at_constant(pte, key, indices[digest], len(named[key]))
            if sha256(_named_bytes(pte, key)).digest() != digest:
                raise AssertionError(f"the weight {key} does not read back from the file")

    if shared or is_edited:
        program, others = private.serialize_again(emitted, config, dict.fromkeys(shared, _STUB))
    else:
        program, others = private.serialized_files(emitted)
    data_files = {
        f"{tag.removesuffix('.ptd')}.ptd": Spool(len(x), x.write_to_file) for tag, x in others.items()
    }
    return Spool(len(program), program.write_to_file, share if shared else None), data_files


def _point_at_constant(pte: memoryview, key: str, index: int, size: int) -> None:
    """Make the named data under ``key`` the constant of this index. The constant segment is the first."""
    program, segment = _root(pte), _segment_of(pte, key)
    constants = Table(pte, program.Indirect(_at(program, _CONSTANT_SEGMENT)))
    (offset,) = struct.unpack_from("<Q", pte, constants.Vector(constants.Offset(_OFFSETS)) + 8 * index)
    struct.pack_into("<Q", pte, _at(segment, _OFFSET), offset)
    struct.pack_into("<Q", pte, _at(segment, _SIZE), size)


def _named_bytes(pte: memoryview, key: str) -> memoryview:
    """Return what the runtime will find under a key."""
    segment = _segment_of(pte, key)
    places = _SEGMENT_BASE, _at(segment, _OFFSET), _at(segment, _SIZE)
    base, offset, size = (struct.unpack_from("<Q", pte, place)[0] for place in places)
    return pte[base + offset : base + offset + size]


def _root(pte: memoryview) -> Table:
    return Table(pte, struct.unpack_from("<I", pte)[0])


def _segment_of(pte: memoryview, key: str) -> Table:
    program = _root(pte)
    named = next(
        each for each in _tables(program, _NAMED_DATA) if each.String(_at(each, _KEY)) == key.encode()
    )
    return _tables(program, _SEGMENTS)[struct.unpack_from("<I", pte, _at(named, _NAMED_SEGMENT))[0]]


def _tables(table: Table, field: int) -> list[Table]:
    start, count = table.Vector(table.Offset(field)), table.VectorLen(table.Offset(field))
    return [Table(table.Bytes, table.Indirect(start + 4 * index)) for index in range(count)]


def _at(table: Table, field: int) -> int:
    assert table.Offset(field), "a field that is zero has no place"
    return table.Pos + table.Offset(field)
