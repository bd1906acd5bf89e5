"""ExecuTorch's partitioner for Vulkan: what it takes, and what it must not be left to take."""

import functools
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.backends.quantization import refuse_foreign_quantization
from exportslim.backends.tags import TAG, is_written_in_place
from exportslim.graph.nodes import arguments, name_of, placeholders
from exportslim.runtime import get_runtime

# The backend has no shader for these. It would drop the rounding, or fail when the file is loaded.
_FOREIGN = ("per_token", "per_channel_group")
_ALIASES_STATE = "alias_buffer_mutations"


def partitioners(program: ExportedProgram) -> list[Any]:
    refuse_foreign_quantization(program, "vulkan", lambda node: any(x in name_of(node) for x in _FOREIGN))
    return [_module().VulkanPartitioner()]


def takes(node: Node) -> bool:
    """Whether the partitioner takes a call of an edge program, and the runtime then runs it."""
    module = _module()
    support = module.VulkanSupportedOperators(
        module.utils.DEFAULT_TEXTURE_LIMITS, module.utils.DEFAULT_BUFFER_LIMIT
    )
    return support.is_node_supported({}, node) and not _fails_on_the_device(node)


def _fails_on_the_device(node: Node) -> bool:
    """The runtime normalizes one axis only, and packs no constant as the left factor of ``addmm``."""
    args = arguments(node)
    if name_of(node) == "native_layer_norm":
        return len(args["normalized_shape"]) > 1
    return name_of(node) == "addmm" and args["mat1"].op == "placeholder" and args["mat2"].op != "placeholder"


def leave_state_outside(result: Any) -> None:
    """Leave written buffers to the runtime.

    The backend would return a buffer's new value to a caller that has no place for it, and fail. The
    exceptions are the caches of its own attention operators, and a user who asks it to alias buffers.
    """
    program = result.tagged_exported_program
    signature, specs = program.graph_signature, result.partition_tags
    for node in placeholders(program.graph):
        is_state = signature.inputs_to_buffers.get(node.name) in signature.buffers_to_mutate.values()
        if is_state and TAG in node.meta and not is_written_in_place(node):
            options = {spec.key: any(spec.value) for spec in specs[node.meta[TAG]].compile_specs}
            if not options.get(_ALIASES_STATE):
                del node.meta[TAG]


@functools.cache
def _module() -> Any:
    get_runtime()  # before the backend's modules, which load the quantized kernels
    from executorch.backends.vulkan.partitioner import vulkan_partitioner

    return vulkan_partitioner
