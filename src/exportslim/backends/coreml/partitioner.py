"""ExecuTorch's partitioner for Core ML: what it takes, and what it must not be left to take."""

import importlib.util
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.backends.forms.ranks import highest_rank
from exportslim.backends.quantization import refuse_foreign_quantization
from exportslim.backends.tags import TAG
from exportslim.errors import InputError
from exportslim.graph import sizes
from exportslim.graph.nodes import arguments, dtype_of, name_of, placeholders, shape_of
from exportslim.ops.qdq import chooses_parameters

MAX_RANK = 5


def partitioners(program: ExportedProgram) -> list[Any]:
    """Return a partitioner for iOS 18 and macOS 15, the first with state and with attention as one call."""
    if not importlib.util.find_spec("coremltools"):
        raise InputError(
            "The target coreml needs coremltools, which ExecuTorch installs on macOS and on Linux for "
            "x86-64, with Python up to 3.13. Lower there, or run: pip install coremltools"
        )
    refuse_foreign_quantization(program, "coreml", _is_foreign)
    import coremltools
    from executorch.backends.apple.coreml.compiler import CoreMLBackend
    from executorch.backends.apple.coreml.partition import CoreMLPartitioner

    specs = CoreMLBackend.generate_compile_specs(minimum_deployment_target=coremltools.target.iOS18)
    return [CoreMLPartitioner(compile_specs=specs)]


def _is_foreign(node: Node) -> bool:
    """Core ML takes only scales that are constant, and groups only in torchao's operators."""
    name = name_of(node)
    return chooses_parameters(node) or "per_token" in name or "per_channel_group" in name


def takes(node: Node) -> bool:
    """Return False for the calls that Core ML refuses, or fails to convert, though it has their operator."""
    name, args = name_of(node), arguments(node)
    if name in ("add", "sub") and args["alpha"] != 1:
        return False
    if name in ("argmax", "argmin") and args["dim"] is None:
        return False
    if name == "rms_norm" and args["eps"] is None:  # It fails, or takes another default than PyTorch.
        return False
    if name == "index_put" and None in args["indices"]:  # It reads each index as the start of a slice.
        counts = (sizes.product(shape_of(index)) for index in args["indices"] if index is not None)
        return all(map(sizes.is_one, counts)) and not args["accumulate"] and highest_rank(node) <= MAX_RANK
    return highest_rank(node) <= MAX_RANK


def leave_integer_state_outside(result: Any) -> None:
    """Core ML holds every state in float16, in which a counter would stop at 2,048."""
    signature = result.tagged_exported_program.graph_signature
    for node in placeholders(result.tagged_exported_program.graph):
        is_state = signature.inputs_to_buffers.get(node.name) in signature.buffers_to_mutate.values()
        if is_state and not dtype_of(node).is_floating_point:
            node.meta.pop(TAG, None)
