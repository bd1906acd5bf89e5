"""Giving each written tensor one name in all methods, and finding the names that are ambiguous."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from exportslim.analysis.aliases import written_state
from exportslim.analysis.state import MAY_BE_STATE, assumed_constants, possible_state
from exportslim.errors import InputError
from exportslim.graph.editor import Editor
from exportslim.graph.origins import identity_of
from exportslim.graph.signature import fingerprint_of

Methods = Mapping[str, ExportedProgram]


def with_state_in_buffers(methods: Methods) -> dict[str, ExportedProgram]:
    """Return methods in which each written tensor is a buffer, with one name.

    Export may lift such a tensor as a constant, and two wrappers of one model give its buffers two names.
    """
    written = {identity_of(x) for program in methods.values() for x in _written_by(program).values()}
    found = [each for program in methods.values() for each in possible_state(program, unused_too=True)]
    candidates: dict[Hashable, list[str]] = defaultdict(list)
    bearers: dict[str, set[Hashable]] = defaultdict(set)
    for spec, tensor in sorted(found, key=lambda each: MAY_BE_STATE.index(each[0].kind)):
        candidates[identity_of(tensor)].append(str(spec.target))
        bearers[str(spec.target)].add(identity_of(tensor))
    # A name that no other tensor has goes first, and then a buffer's.
    names = {key: min(candidates[key], key=lambda name: len(bearers[name])) for key in written}
    return {method: _renamed(program, names) for method, program in methods.items()}


def tensors_by_name(methods: Methods) -> dict[str, dict[str, torch.Tensor]]:
    """Return, for each name that some method writes, the tensor that each method uses under it."""
    written = set().union(*map(written_state, methods.values()))
    found: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for method, program in methods.items():
        for spec, tensor in possible_state(program):
            if spec.target in written:
                found[str(spec.target)][method] = tensor
    return dict(found)


def check_nothing_written_was_folded(methods: Methods) -> None:
    """Refuse a method that ``optimize`` saw alone, if it reads what another method writes."""
    for reader, program in methods.items():
        assumed = assumed_constants(program)
        for writer in [method for method in methods if method != reader] if assumed else ():
            for name, tensor in _written_by(methods[writer]).items():
                if name in assumed or fingerprint_of(tensor) in assumed.values():
                    raise InputError(
                        f"Method {reader!r} went through optimize alone, which took the buffer {name!r} for "
                        f"a constant, but method {writer!r} writes it. Pass the methods to lower as they "
                        "were exported: it optimizes them together."
                    )


def _written_by(program: ExportedProgram) -> dict[str, torch.Tensor]:
    names = written_state(program)
    return {str(spec.target): tensor for spec, tensor in possible_state(program) if spec.target in names}


def _renamed(program: ExportedProgram, names: Mapping[Hashable, str]) -> ExportedProgram:
    held = [(spec, names.get(identity_of(x))) for spec, x in possible_state(program, unused_too=True)]
    used = {spec.arg.name for spec, _ in possible_state(program)}
    # Another tensor that nothing reads must not be taken for the state whose name it has.
    strays = {spec.arg.name for spec, name in held if not name and spec.target in names.values()} - used
    if not strays and all(
        spec.kind is InputKind.BUFFER and spec.target == name for spec, name in held if name
    ):
        return program
    editor, state = Editor(program), {spec.arg.name: name for spec, name in held if name}
    assert editor.signature
    for node in [node for node in editor.signature.specs if node.name in strays]:
        editor.erase(node)
    for name in dict.fromkeys(state.values()):
        editor.signature.merge_as_buffer(
            [x for x in editor.signature.specs if state.get(x.name) == name], name
        )
    return editor.finish_program()
