"""How each written buffer gets its first value.

The loader copies a stored value into place whenever it loads a method that has the buffer. That suits a
buffer of one method that does not start at zero. Zeros would waste room in the file, and a buffer that
methods share must not be reset when the second of them loads. A prologue starts those in the first call.
"""

from collections.abc import Collection, Iterator

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.errors import InputError
from exportslim.graph.nodes import placeholders
from exportslim.graph.signature import bytes_by_element

STORED = "et_init_buffer"  # With this in a placeholder's metadata, ExecuTorch stores the first value.


def store_first_values(program: ExportedProgram, shared: Collection[str], is_visible: bool) -> None:
    """Mark the buffers that the loader starts.

    Args:
        is_visible: Whether the application can reach buffers by name. It may then fill one before the first
            call, so zeros are stored too.
    """
    for name, node, first in written_buffers(program):
        if name not in shared and (is_visible or not starts_at_zero(first)):
            node.meta[STORED] = True


def check_all_start_at_zero(program: ExportedProgram) -> None:
    """Refuse a first value that would be lost, where the application supplies each buffer's memory."""
    for name, _, first in written_buffers(program):
        if not starts_at_zero(first):
            raise InputError(
                f"The buffer {name!r} does not start at zero, and with alloc_mutable_buffers=False the file "
                "cannot hold its first value. Export it as zeros and fill it in the application, or let the "
                "runtime allocate it."
            )


def written_buffers(program: ExportedProgram) -> Iterator[tuple[str, Node, torch.Tensor]]:
    """Yield the name, the placeholder and the first value of each buffer of a functional program."""
    signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
    names, written = signature.inputs_to_buffers, set(signature.buffers_to_mutate.values())
    for node in placeholders(program.graph):
        if (name := names.get(node.name)) in written:
            yield name, node, stored[name]


def starts_at_zero(tensor: torch.Tensor) -> bool:
    return not bytes_by_element(tensor).any()  # It goes by bytes, since cleared memory does not hold -0.0.
