"""Calls that take a cache to its later positions, and a list of the slots that no call reached.

Nothing here knows what a cache is. It watches which slots of the state each call changes. They move
either with an integer input, which is then a position, or by themselves from one call to the next.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch.export import ExportedProgram

from exportslim.graph.nodes import arguments, name_of, placeholders, shape_of
from exportslim.verification.calls import Call, declared_inputs
from exportslim.verification.instance import Instance
from exportslim.verification.observation import CallFailed, Observation, equal_elements, observe
from exportslim.verification.reference import Reference

# By a tensor of state and one of its axes: whether each slot differs from how it began.
_Slots: TypeAlias = dict[tuple[str, int], torch.Tensor]

# State that advances by itself is filled call by call, and each call's observation holds what changed.
_MOST_REPEATS, _MOST_BYTES_OBSERVED = 64, 2**28


def with_later_positions(reference: Reference) -> list[Call]:
    """Return the reference's calls, and more that reach the middle and both ends of the state."""
    calls = reference.calls
    changed = [_changed_slots(reference, seen) for seen in reference.observations]
    if not any(not slots.all() for each in changed for slots in each.values()):
        return calls
    # An example of zeros may write nothing that shows, and then its random variant comes second.
    first = 0 if changed[0] else 1
    example, later = calls[first], []
    for name in _integer_inputs(reference.program):
        if shifts := _shifts(reference, example, name, changed[first]):
            calls = [_counting_on(call, example, name) for call in calls]
            later += [_shifted(example, name, shift) for shift in shifts]
    repeats = _repeats_that_fill(reference, changed[first], *changed[-2:])
    later += [Call(example.arguments, "further calls that fill the state", optional=True)] * repeats
    generator = torch.Generator().manual_seed(0)
    return [*calls, *(_with_other_contents(reference.program, call, generator) for call in later)]


def unreached_slots(reference: Reference) -> set[str]:
    """Describe each axis of the state that the calls changed without reaching both of its ends."""
    reached: _Slots = {}
    for seen in reference.observations:
        for key, slots in _changed_slots(reference, seen).items():
            reached[key] = reached.get(key, slots) | slots
    return {
        f"{name} (slots {_first(slots)} to {_last(slots)} of {len(slots)} on axis {axis})"
        for (name, axis), slots in reached.items()
        if not (slots[0] and slots[-1])
    }


def _changed_slots(reference: Reference, seen: Observation) -> _Slots:
    found = {}
    for name in (name for name in seen.written if name.startswith("state")):
        start = reference.unwritten(0, name)
        if (positions := seen.written.changed_positions(name)) is not None:
            for axis, indices in enumerate(torch.unravel_index(positions, start.shape)):
                found[name, axis] = torch.zeros(start.shape[axis], dtype=torch.bool).index_fill_(
                    0, indices, True
                )
        elif (value := seen.written[name]).shape == start.shape:
            changed = ~equal_elements(start, value)
            for axis, size in enumerate(value.shape):
                found[name, axis] = changed.movedim(axis, 0).reshape(size, -1).any(1)
    return found


def _first(slots: torch.Tensor) -> int:
    return int(slots.nonzero()[0])


def _last(slots: torch.Tensor) -> int:
    return int(slots.nonzero()[-1])


def _integer_inputs(program: ExportedProgram) -> Iterator[str]:
    for name, value in declared_inputs(program).items():
        is_integer_tensor = isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64)
        if is_integer_tensor or isinstance(value, torch.SymInt):
            yield name


def _shifts(reference: Reference, example: Call, name: str, before: _Slots) -> list[int]:
    """If an input is a position, return what to add to reach the next slots, the middle and the ends."""
    has_room_ahead = any(not slots[-1] for slots in before.values())
    step = 1 if has_room_ahead else -1  # a kernel may abort the process on a position out of range
    try:
        (seen,) = observe(Instance(reference.program, reference.guard), [_shifted(example, name, step)])
    except CallFailed:
        return []  # ``unreached_slots`` then reports the state
    shifts: set[int] = set()
    for key, after in _changed_slots(reference, seen).items():
        slots = before.get(key, after)
        if (stride := (_last(after) - _last(slots)) * step) > 0:
            behind, ahead = _first(slots) // stride, (len(slots) - 1 - _last(slots)) // stride
            width = int(slots.sum())
            wanted = (-behind, width, 2 * width, ahead // 2, ahead)
            shifts.update(shift for shift in wanted if shift and shift <= ahead)
    return sorted(shifts)


def _shifted(example: Call, name: str, shift: int) -> Call:
    moved = example.arguments | {name: example.arguments[name] + shift}
    return Call(moved, f"{name} moved by {shift}", optional=True)


def _counting_on(call: Call, example: Call, name: str) -> Call:
    """Make the positions of a resized call consecutive, since two writes to one slot have no set order."""
    given, original = call.arguments[name], example.arguments[name]
    if not isinstance(given, torch.Tensor) or given.shape == original.shape or (original.diff() != 1).any():
        return call
    counting = given[..., :1] + torch.arange(given.shape[-1], dtype=given.dtype)
    return replace(call, arguments=call.arguments | {name: counting})


def _repeats_that_fill(reference: Reference, first: _Slots, before_last: _Slots, last: _Slots) -> int:
    """Return how many more calls fit into state that moves on by itself when a call is repeated."""
    room = [
        int((~slots).sum() // first[key].sum())
        for key, slots in last.items()
        if key in first and key in before_last and slots.sum() > before_last[key].sum()
    ]
    observed = reference.observations[-1].written.nbytes
    return min(max(room, default=0), _MOST_REPEATS, _MOST_BYTES_OBSERVED // max(observed, 1))


def _with_other_contents(program: ExportedProgram, call: Call, generator: torch.Generator) -> Call:
    """Draw new floats and tokens, since slots that all hold the same would hide a read of the wrong one."""
    vocabularies, varied = _vocabularies(program), dict(call.arguments)
    for name, value in call.arguments.items():
        if name in vocabularies:
            varied[name] = torch.empty_like(value).random_(vocabularies[name], generator=generator)
        elif isinstance(value, torch.Tensor) and value.is_floating_point():
            varied[name] = value * torch.empty_like(value).uniform_(0.5, 1, generator=generator)
    return replace(call, arguments=varied)


def _vocabularies(program: ExportedProgram) -> Mapping[str, Any]:
    """Return the size of the table, for each input that nothing but one embedding reads."""
    inputs, found = declared_inputs(program), {}
    for node in placeholders(program.graph):
        readers = [user for user in node.users if name_of(user) != "sym_size"]
        if node.name in inputs and [name_of(user) for user in readers] == ["embedding"]:
            lookup = arguments(readers[0])
            if lookup["indices"] is node and isinstance(rows := shape_of(lookup["weight"])[0], int):
                found[node.name] = rows
    return found
