"""Choosing how a written buffer is stored, where no caller can see it.

Each rewrite is decided for all the methods at once, since they share the buffer.
"""

from executorch.exir import ExecutorchBackendConfig

from exportslim.lowering.state.storage.order import with_state_permuted
from exportslim.lowering.state.storage.parts import with_state_split
from exportslim.lowering.state.storage.rows import with_state_in_rows

__all__ = ["is_state_hidden", "with_state_in_rows", "with_state_permuted", "with_state_split"]


def is_state_hidden(config: ExecutorchBackendConfig | None) -> bool:
    """Whether the application has no way to read or to supply a buffer."""
    config = config or ExecutorchBackendConfig()
    given = config.memory_planning_pass
    planners = given.values() if isinstance(given, dict) else [given]
    is_named = config.emit_mutable_buffer_names or config.external_mutable_weights
    return not is_named and all(getattr(planner, "alloc_mutable_buffers", False) for planner in planners)
