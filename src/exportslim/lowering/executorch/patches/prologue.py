"""Starting written buffers in a method's first call.

Upstream fault: a buffer whose first value is not stored holds whatever its arena held, and one whose value is
stored is reset whenever another method that shares it is loaded.

    if this is the first call since loading:
        start the buffers of this method alone
        if the mark of the shared buffers is not in the arena:
            start them, and write the mark
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch.export import ExportedProgram

from exportslim.graph.signature import bytes_by_element
from exportslim.lowering.executorch.emission import Emitted
from exportslim.lowering.executorch.patches.arenas import STATE_ARENA, grow_state_arena
from exportslim.lowering.executorch.patches.assembler import Assembler, Block
from exportslim.lowering.state.first_values import STORED, starts_at_zero, written_buffers

_STORED_ZEROS = 1 << 10
_LONGEST_COPY = 1 << 20
_MARK_BYTES = 8


class _Buffer(NamedTuple):
    name: str
    block: Block
    first: bytes | None  # None stands for zeros.


def start_state(emitted: Emitted) -> bool:
    """Give a prologue to each method that has a buffer whose first value is not stored."""
    marks: dict[tuple[str, ...], Block] = {}
    is_changed = False
    for plan in emitted.plans:
        groups: dict[tuple[str, ...], list[_Buffer]] = defaultdict(list)
        for buffer in _unstored(emitted.manager.exported_program(plan.name)):
            if plan.name in (users := tuple(emitted.state_users.get(buffer.name, [plan.name]))):
                groups[users].append(buffer)
        if not groups:
            continue
        code, is_changed = Assembler(emitted.manager, plan), True
        with code.in_first_call():
            _start(code, groups.pop((plan.name,), []))
            for users, buffers in groups.items():
                if users not in marks:
                    marks[users] = Block(STATE_ARENA, grow_state_arena(emitted, _MARK_BYTES), _MARK_BYTES)
                with code.unless_marked(marks[users], _mark_of(buffers)):
                    _start(code, buffers)
        code.prepend()
    return is_changed


def _unstored(program: ExportedProgram) -> Iterable[_Buffer]:
    for name, node, first in written_buffers(program):
        spec = node.meta["spec"]
        if spec.mem_id is not None and first.numel() and not node.meta.get(STORED):
            in_memory = first.permute(spec.dim_order)
            data = None if starts_at_zero(in_memory) else bytes_by_element(in_memory).numpy().tobytes()
            yield _Buffer(name, Block(spec.mem_id, spec.mem_offset, first.nbytes), data)


def _start(code: Assembler, buffers: Sequence[_Buffer]) -> None:
    for _, block, first in buffers:
        if first is not None:
            code.copy(code.constant(first), block)
    _clear(code, _merged(block for _, block, first in buffers if first is None))


def _clear(code: Assembler, blocks: Sequence[Block]) -> None:
    """Copy a few stored zeros over the first block, and from there in long runs over the rest."""
    cleared: Block | None = None
    for block in sorted(blocks, key=lambda block: -block.size):
        if cleared is None:
            cleared = block._replace(size=min(block.size, _LONGEST_COPY))
            run = min(block.size, _STORED_ZEROS)
            _repeat(code, code.constant(bytes(run)), run, cleared)
            block = Block(block.arena, cleared.end, block.size - cleared.size)
        if block.size:
            run = min(block.size, cleared.size)
            _repeat(code, code.bytes_at(cleared._replace(size=run)), run, block)


def _repeat(code: Assembler, zeros: int, run: int, block: Block) -> None:
    code.copy(zeros, block._replace(size=run), times=block.size // run)
    if block.size % run:
        code.copy(zeros, Block(block.arena, block.end - run, run))


def _merged(blocks: Iterable[Block]) -> list[Block]:
    merged: list[Block] = []
    for block in sorted(blocks):
        if merged and (merged[-1].arena, merged[-1].end) == (block.arena, block.offset):
            merged[-1] = merged[-1]._replace(size=merged[-1].size + block.size)
        else:
            merged.append(block)
    return merged


def _mark_of(buffers: Sequence[_Buffer]) -> bytes:
    """Return a digest of the buffers, so that the mark of another model is not taken for theirs."""
    digest = hashlib.sha256()
    for name, block, first in sorted(buffers):
        digest.update(f"{name} {block}".encode() + (first or b""))
    return digest.digest()[:_MARK_BYTES]
