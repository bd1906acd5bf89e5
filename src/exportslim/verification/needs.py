"""The least memory in which the runtime can run a program's file."""

from collections.abc import Iterable

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.analysis.aliases import written_state
from exportslim.backends.target import Target
from exportslim.graph.nodes import arguments, name_of, source_of
from exportslim.graph.private import storage_id
from exportslim.graph.signature import is_plain
from exportslim.lowering import Lowered
from exportslim.ops.families import CONVOLUTIONS, PERMUTES
from exportslim.ops.half import is_widening
from exportslim.ops.qdq import is_dequantize
from exportslim.resources import require_memory
from exportslim.verification.execution import stored_in

_WEIGHT_ARGUMENTS = {
    **dict.fromkeys(("linear", *CONVOLUTIONS), "weight"),
    "addmm": "mat2",
    "mm": "mat2",
    "matmul": "other",
}
_DOING = "Running the file to verify it"
_ADVICE = "Close other programs, quantize the model, or shorten its cache."


def check_file_will_fit(programs: Iterable[ExportedProgram], target: Target) -> None:
    """Refuse a program whose file could not be verified, before any time is spent on lowering it."""
    if target.runs_on_host:
        programs = list(programs)
        require_memory(
            state_bytes(programs) + (_packed_bytes(programs) if target.delegate else 0), _DOING, _ADVICE
        )


def check_file_fits(programs: Iterable[ExportedProgram], lowered: Lowered) -> None:
    if lowered.target.runs_on_host and (facts := lowered.report.lowering):
        files = len(lowered.pte) + sum(map(len, lowered.ptds.values()))
        # A weight in 16 bits is packed in 32, and no more of any is packed than the files hold.
        packed = min(_packed_bytes(programs), 2 * files) if facts.partitions else 0
        require_memory(facts.planned_bytes + packed, _DOING, _ADVICE)


def state_bytes(programs: Iterable[ExportedProgram]) -> int:
    sizes: dict[str, int] = {}
    for program in programs:
        stored = stored_in(program)
        sizes |= {name: stored[name].nbytes for name in written_state(program) if is_plain(stored.get(name))}
    return sum(sizes.values())


def _packed_bytes(programs: Iterable[ExportedProgram]) -> float:
    """Return the memory of the weights that a delegate packs for its kernels as it loads them."""
    sizes = {}
    for program in programs:
        stored = stored_in(program)
        names = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
        for node in program.graph.nodes:
            if name_of(node) in _WEIGHT_ARGUMENTS:
                source, bytes_each = _stored_form(arguments(node)[_WEIGHT_ARGUMENTS[name_of(node)]])
                if is_plain(weight := stored.get(names.get(source.name) or "")):
                    assert isinstance(weight, torch.Tensor)
                    width = 4 if weight.dtype == torch.bfloat16 else weight.itemsize
                    sizes[storage_id(weight)] = weight.numel() * (bytes_each or width)
    return sum(sizes.values())


def _stored_form(weight: Node) -> tuple[Node, float | None]:
    """Return the node that a weight comes from, and a packed element's bytes if its dtype does not say."""
    if is_dequantize(weight):
        return _stored_form(source_of(weight))[0], 0.5 if arguments(weight).get("quant_max") == 7 else None
    if is_widening(weight):
        return _stored_form(source_of(weight))[0], 4
    return _stored_form(source_of(weight)) if name_of(weight) in PERMUTES else (weight, None)
