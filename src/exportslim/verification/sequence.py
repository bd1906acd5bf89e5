"""Calls of several methods in turn, each of which sees the state that those before it left."""

import itertools
from collections.abc import Collection, Hashable, Iterator, Mapping

import torch
from torch.export import ExportedProgram

from exportslim.graph import private
from exportslim.graph.editor import Editor
from exportslim.graph.signature import is_plain
from exportslim.verification.calls import Call
from exportslim.verification.execution import Programs, stored_in
from exportslim.verification.reference import Reference


def turns_of(
    methods: Programs, calls: list[Call], tolerance: float | None, shared_names: Collection[str]
) -> Iterator[tuple[str, Reference]]:
    """Yield a reference for each run of calls of one method.

    Methods share what is one tensor, and also the buffers that the user has had shared by name.
    """
    state: dict[Hashable, torch.Tensor] = {}
    for method, run in itertools.groupby(calls, lambda call: call.method):
        program = methods[method]
        keys = {name: _keys(name, x, shared_names) for name, x in stored_in(program).items() if is_plain(x)}
        latest = {name: state[key] for name in keys for key in keys[name] if key in state}
        reference = Reference(_starting_from(program, latest), list(run), tolerance)
        for name in keys:
            if (value := reference.observations[-1].written.get(f"state {name}")) is not None:
                state |= dict.fromkeys(keys[name], value)
        yield method, reference


def _keys(name: str, tensor: torch.Tensor, shared_names: Collection[str]) -> list[Hashable]:
    memory = private.storage_id(tensor), tensor.storage_offset(), tensor.shape
    return [memory, name] if name in shared_names else [memory]


def _starting_from(program: ExportedProgram, state: Mapping[str, torch.Tensor]) -> ExportedProgram:
    editor = Editor(program)
    assert editor.signature
    for node, spec in editor.signature.specs.items():
        if spec.target in state:
            editor.signature.reset_buffer(node, state[spec.target])
    return editor.finish_program()
