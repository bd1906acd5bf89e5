"""The tensors of a program that some method of its model may write."""

from collections.abc import Iterator

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec
from torch.fx import Node

from exportslim.analysis.aliases import written_state
from exportslim.graph.copying import same_structure
from exportslim.graph.nodes import placeholders
from exportslim.graph.signature import fingerprint_of, is_plain

# Export lifts a tensor that the model reaches by a plain attribute as a constant, even if it is written.
MAY_BE_STATE = (InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_ASSUMED = "exportslim.assumed_constant"
_FROM_THE_START = "exportslim.from_the_start"


def possible_state(
    program: ExportedProgram, unused_too: bool = False
) -> Iterator[tuple[InputSpec, torch.Tensor]]:
    """Yield the buffers and constants that the program reads or writes, or all that it has."""
    stored, signature = {**program.state_dict, **program.constants}, program.graph_signature
    results = {spec.target for spec in signature.output_specs}
    for node, spec in zip(placeholders(program.graph), signature.input_specs, strict=True):
        is_used = spec.kind in MAY_BE_STATE and (unused_too or node.users or spec.target in results)
        if is_used and is_plain(tensor := stored[str(spec.target)]) and tensor.numel():
            yield spec, tensor


def note_assumed_constants(original: ExportedProgram, optimized: ExportedProgram) -> None:
    """Record in the result which tensors the passes were free to fold, in a place that a ``.pt2`` keeps.

    The optimizer sees one method, so it cannot know whether another writes them.
    """
    if same_structure(original.graph_module, optimized.graph_module):
        return
    written = written_state(original)
    assumed = assumed_constants(original) | {
        str(spec.target): fingerprint_of(tensor)
        for spec, tensor in possible_state(original)
        if spec.target not in written
    }
    if assumed:
        meta = optimized.graph_module.meta
        meta["custom"] = {**meta.get("custom", {}), _ASSUMED: assumed}


def assumed_constants(program: ExportedProgram) -> dict[str, str]:
    """Return the fingerprint of each tensor that an earlier ``optimize`` took for a constant, by name."""
    return program.graph_module.meta.get("custom", {}).get(_ASSUMED, {})


def note_counts_from_the_start(update: Node) -> None:
    """Record that no position of an ``index_put`` is negative, unless it is out of range too."""
    update.meta["custom"] = {**update.meta.get("custom", {}), _FROM_THE_START: True}


def counts_from_the_start(update: Node) -> bool:
    return _FROM_THE_START in update.meta.get("custom", {})
