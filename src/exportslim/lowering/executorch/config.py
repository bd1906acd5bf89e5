"""Reading and deriving ExecuTorch's configurations."""

import copy
from dataclasses import replace
from typing import Any, TypeAlias

from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass

from exportslim.lowering.executorch import private

BackendConfig: TypeAlias = ExecutorchBackendConfig
CompileConfig: TypeAlias = EdgeCompileConfig


def own_compile_config(given: CompileConfig | None) -> CompileConfig:
    """Return a copy, since ExecuTorch writes to the configuration that it is given."""
    return copy.copy(given) if given else private.unchecked_compile_config()


def planner_of(config: BackendConfig, method: str) -> Any:
    given = config.memory_planning_pass
    return given.get(method, BackendConfig().memory_planning_pass) if isinstance(given, dict) else given


def has_default_planner(config: BackendConfig) -> bool:
    return config.memory_planning_pass is BackendConfig().memory_planning_pass


def has_plain_planner(config: BackendConfig) -> bool:
    """Return whether one ``MemoryPlanningPass``, of no subclass, plans all methods."""
    return type(config.memory_planning_pass) is MemoryPlanningPass


def has_state_arena(config: BackendConfig) -> bool:
    """Return whether the written buffers of all methods lie in an arena of their own, one for each name."""
    return getattr(config.memory_planning_pass, "share_mutable_buffers", False)


def allocates_state(config: BackendConfig, method: str) -> bool:
    """Return whether the plan has room for the written buffers. If not, the application supplies them."""
    return getattr(planner_of(config, method), "alloc_mutable_buffers", True)


def is_state_visible(config: BackendConfig) -> bool:
    """Return whether the application can reach a written buffer by its name."""
    return config.emit_mutable_buffer_names or config.external_mutable_weights


def with_state_arena(config: BackendConfig) -> BackendConfig:
    """Return the configuration with a copy of its plain planner that has an arena for state."""
    old = config.memory_planning_pass
    planner = MemoryPlanningPass(
        old.memory_planning_algo,
        old.allow_lifetime_and_storage_overlap,
        old.alloc_graph_input,
        old.alloc_graph_output,
        share_mutable_buffers=True,
        alignment=old.alignment,
    )
    return replace(config, memory_planning_pass=planner)
