"""From the edge dialect to instructions and a plan of memory, by ExecuTorch's own emitter."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from executorch.exir import (
    EdgeCompileConfig,
    EdgeProgramManager,
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
    to_edge_transform_and_lower,
)
from executorch.exir.passes.reinplace import DEFAULT_INPLACEABLE_OPS, reinplace_pass
from executorch.exir.schema import ExecutionPlan
from torch.export import ExportedProgram

from exportslim.lowering.executorch import private
from exportslim.lowering.executorch.edge import as_passes
from exportslim.lowering.executorch.hooks.constants import DeferredConstants
from exportslim.lowering.executorch.hooks.loops import unplan_loop_operands
from exportslim.lowering.executorch.hooks.sizes import emit_arithmetic, emit_windows, plan_sizes

HOOKS = [plan_sizes, emit_arithmetic, emit_windows, unplan_loop_operands]


@dataclass(frozen=True)
class Emitted:
    """A program that is emitted and not yet serialized, as the patches see it.

    Attributes:
        state_users: For each buffer in the arena of state, the methods that use it.
    """

    manager: ExecutorchProgramManager
    state_users: Mapping[str, Sequence[str]]

    @property
    def plans(self) -> list[ExecutionPlan]:
        """The plan of each method, but for the constant methods."""
        return [x for x in self.manager.executorch_program.execution_plan if x.name in self.manager.methods]


def emit(
    programs: Mapping[str, ExportedProgram],
    constant_methods: dict[str, Any] | None,
    compile_config: EdgeCompileConfig,
    config: ExecutorchBackendConfig,
) -> tuple[ExecutorchProgramManager, bool]:
    """Emit the programs, which are rewritten in place on the way. Also return whether to serialize again."""
    # ExecuTorch's own updates in place overlook views, so only the operators that the user added get them.
    for program in programs.values() if config.reinplace_extra_ops else ():
        reinplace_pass(program, config.reinplace_extra_ops - DEFAULT_INPLACEABLE_OPS)
    config = replace(config, run_reinplace_pass=False, reinplace_extra_ops=None)
    constants = DeferredConstants()
    for hook in [*HOOKS, constants.hook]:
        config = hook(config)
    edge = EdgeProgramManager(
        dict(programs), constant_methods, private.unchecked_compile_config(compile_config)
    )
    # Without no_grad, retracing a loop would trace its backward pass too.
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Mutation on a buffer")  # It says that first values are lost.
        emitted = edge.to_executorch(config)
    return emitted, constants.restore(emitted)


def delegated_by_stock(
    programs: dict[str, ExportedProgram],
    passes: Mapping[str, Sequence[Any]],
    partitioners: Mapping[str, Sequence[Any]],
    constant_methods: dict[str, Any] | None,
    config: EdgeCompileConfig,
) -> EdgeProgramManager:
    """Return what ExecuTorch's own flow hands to its emitter."""
    return to_edge_transform_and_lower(
        programs,
        {name: as_passes(listed) for name, listed in passes.items()} if any(passes.values()) else None,
        partitioners,
        constant_methods,
        config,
    )
