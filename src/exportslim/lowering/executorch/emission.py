"""From the edge dialect to a ``.pte``: planning memory and emitting instructions."""

import warnings
from dataclasses import replace

import torch
from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig, ExecutorchProgramManager
from executorch.exir.passes.reinplace import DEFAULT_INPLACEABLE_OPS, reinplace_pass
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass

from exportslim.lowering.bounds import PlanSizes, check_bounds, make_room_for_views
from exportslim.lowering.executorch.patches.shared_weights import serialized
from exportslim.lowering.executorch.views import with_slices_as_views
from exportslim.lowering.flow.emission import resize_carries, with_operands_unplanned
from exportslim.lowering.flow.while_loops import close_loops
from exportslim.lowering.legalize.data_dependent import assume_inner_sizes_are_positive
from exportslim.lowering.request import Request
from exportslim.lowering.state.first_values import keep_initial_state, repair_named_state
from exportslim.lowering.state.in_place import update_state_in_place
from exportslim.lowering.state.sharing import declare_shared_state, with_state_shared
from exportslim.lowering.windows import with_windows_emitted


def emit(
    request: Request, edge: EdgeProgramManager, has_bodies: bool
) -> tuple[ExecutorchProgramManager, bytes]:
    """Return the emitted program and the file's bytes. The edge programs are rewritten in place."""
    programs = {method: edge.exported_program(method) for method in sorted(edge.methods)}
    given = with_state_shared(request.backend_config or ExecutorchBackendConfig(), programs)
    keep_initial_state(programs, given)
    declare_shared_state(programs, given)
    for method, program in programs.items():
        check_bounds(method, program)
        if given.reinplace_extra_ops:
            reinplace_pass(program, given.reinplace_extra_ops - DEFAULT_INPLACEABLE_OPS)

    config = with_windows_emitted(with_slices_as_views(_with_our_passes(given), request.kernels))
    # Without no_grad, retracing a loop would trace its backward pass too.
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Mutation on a buffer")  # it says that first values are lost
        emitted = edge.to_executorch(with_operands_unplanned(config) if has_bodies else config)

    repairs = [make_room_for_views, *([close_loops, resize_carries] if has_bodies else [])]
    edits = [repair(plan) for plan in emitted.executorch_program.execution_plan for repair in repairs]
    edits.append(repair_named_state(emitted, programs))
    return emitted, serialized(emitted, config, is_edited=any(edits))


def _with_our_passes(config: ExecutorchBackendConfig) -> ExecutorchBackendConfig:
    """Return the configuration with ExecuTorch's in-place updates and default size planning replaced."""
    if type(config.sym_shape_eval_pass) is ConstraintBasedSymShapeEvalPass:
        config = replace(config, sym_shape_eval_pass=PlanSizes())
    passes = [*config.passes, update_state_in_place, assume_inner_sizes_are_positive]
    return replace(config, passes=passes, run_reinplace_pass=False, reinplace_extra_ops=None)
