"""The order of passes, and nothing else."""

import os
from collections.abc import Collection

from torch.export import ExportedProgram

from exportslim.analysis.state import note_assumed_constants
from exportslim.backends.registry import BACKEND_PASSES, final_passes_of, get_target
from exportslim.backends.target import Pass, Target
from exportslim.driver.manager import PassManager, Result, Schedule
from exportslim.errors import InputError
from exportslim.isolation import isolated
from exportslim.passes.attention import open_attention
from exportslim.passes.chains import collapse_chains
from exportslim.passes.channel_order import fold_channel_order
from exportslim.passes.control_flow import simplify_control_flow, unroll_loops_over_weights
from exportslim.passes.conversions import move_conversions
from exportslim.passes.cse import eliminate_common_subexpressions
from exportslim.passes.dce import eliminate_dead_code
from exportslim.passes.folding import fold_constants
from exportslim.passes.joins import simplify_joins
from exportslim.passes.layout import propagate_layout
from exportslim.passes.no_ops import remove_no_ops
from exportslim.passes.repeats import regroup_repeats
from exportslim.passes.requantization import drop_requantization
from exportslim.passes.slices import propagate_slices
from exportslim.passes.space_to_depth import fold_space_to_depth

# Cheap clean-ups come first, so that the global passes see small graphs.
PASSES: dict[str, Pass] = {
    "dead_code": eliminate_dead_code,
    "no_ops": remove_no_ops,
    "requantization": drop_requantization,
    "duplicates": eliminate_common_subexpressions,
    "folding": fold_constants,
    "control_flow": simplify_control_flow,
    "joins": simplify_joins,
    "chains": collapse_chains,
    "space_to_depth": fold_space_to_depth,
    "slices": propagate_slices,
    "layout": propagate_layout,
    "channel_order": fold_channel_order,
    "repeats": regroup_repeats,
}
# Each runs only for a target that names it in ``extra_passes``.
EXTRA_PASSES: dict[str, Pass] = {
    "unrolling": unroll_loops_over_weights,
    "attention": open_attention,
    "conversions": move_conversions,
    **BACKEND_PASSES,
}
PASS_NAMES = (*PASSES, *EXTRA_PASSES)


@isolated()
def optimize(
    program: ExportedProgram,
    target: Target | str = "generic",
    *,
    disable: Collection[str] = (),
    max_constant_growth: int | None = None,
    dump_dir: str | os.PathLike[str] | None = None,
) -> Result:
    """Return a faster program with the same results, in the dialect that it came in.

    Args:
        program: It is left as it is, and shares its weights with the result.
        target: A ``Target``, or the name of a preset.
        disable: Names of passes to switch off.
        max_constant_growth: The bytes that folding may add to the constants. By default 768 KiB plus 4% of
            the weights.
        dump_dir: A folder to write the graph to, at the start and after each pass that changes it.
    """
    schedule = schedule_for(get_target(target), disable)
    manager = PassManager([program], max_constant_growth=max_constant_growth, dump_dir=dump_dir)
    result = manager.run(program, schedule)
    note_assumed_constants(program, result.program)
    return result


def pass_names_of(target: Target) -> list[str]:
    """Return every name that ``disable`` takes for a pass."""
    for_delegate = target.delegate.passes if target.delegate else ()
    return list(dict.fromkeys([*PASS_NAMES, *for_delegate, *target.passes]))


def schedule_for(target: Target, disable: Collection[str]) -> Schedule:
    disabled = frozenset([disable] if isinstance(disable, str) else disable)
    names = pass_names_of(target)
    if unknown := (disabled - set(names)) | (target.extra_passes - set(EXTRA_PASSES)):
        raise InputError(f"There is no pass {min(unknown)!r}. The passes are: {', '.join(names)}.")
    asked = {name: run for name, run in EXTRA_PASSES.items() if name in target.extra_passes}
    common, extra = (
        {name: run for name, run in passes.items() if name not in disabled}
        for passes in (PASSES, {**asked, **target.passes})
    )
    return Schedule(target, disabled, common, extra, final_passes_of(target))
