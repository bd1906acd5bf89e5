"""The stages from whole edge programs to a file."""

from dataclasses import replace

from exportslim.graph.editor import Editor
from exportslim.lowering.diagnostics import facts
from exportslim.lowering.diagnostics.kernels import missing_kernels, slow_fallbacks, with_emitters_own
from exportslim.lowering.executorch import emission
from exportslim.lowering.executorch.etrecord import link_to_record
from exportslim.lowering.executorch.hooks import views
from exportslim.lowering.executorch.patches import PATCHES
from exportslim.lowering.executorch.patches.arenas import planned_bytes
from exportslim.lowering.executorch.patches.shared_weights import serialized
from exportslim.lowering.job import Job, stage
from exportslim.lowering.kernels import kernels_in
from exportslim.lowering.legalize.data_dependent import assume_inner_sizes_are_positive
from exportslim.lowering.sizes.bounds import warnings_of_bounds, warnings_of_memory
from exportslim.lowering.stages.invariants import reads_back
from exportslim.lowering.state.write_backs import put_written_inputs_first
from exportslim.report.lowering_facts import SlowFallback
from exportslim.report.tally import Tally


@stage()
def diagnose(job: Job) -> None:
    """Find what the report says of the graphs, and keep copies of them, since the emitter rewrites them."""
    job.edge_programs = {name: Editor(program).finish_program() for name, program in job.programs.items()}
    delegates, slow = facts.delegates_of(job.programs), list[SlowFallback]()
    for method, program in job.programs.items():
        job.warnings += [*warnings_of_bounds(method, program), *warnings_of_memory(method, program)]
        if job.request.delegate or job.partitioners_of(method):
            whole = sum(job.reports[method][0].rounds[0].after.values(), Tally())
            slow += slow_fallbacks(method, program, whole)
    job.facts |= {
        "partitions": len(delegates),
        "backends": facts.backends_of(delegates),
        "undelegated": facts.undelegated_in(job.programs),
        "delegate_bytes": facts.delegate_bytes(delegates),
        "missing_kernels": missing_kernels(job.programs, job.request.kernels),
        "slow_fallbacks": tuple(slow),
        **job.monitors.facts(delegates),
    }


@stage(is_optional=True)
def view_state(job: Job) -> None:
    """Have the memory plan put a slice of a buffer where it lies, so that it is not copied."""
    if job.request.kernels.has(views.KERNEL):
        job.config = views.slices_as_views(job.config)


@stage()
def emit(job: Job) -> None:
    """Plan memory and emit instructions."""
    request = job.request
    for method, recorded in job.recorded.items() if request.delegate else ():
        link_to_record(job.programs[method], recorded)
    for program in job.programs.values():
        put_written_inputs_first(program)
    config = replace(job.config, passes=[*job.config.passes, assume_inner_sizes_are_positive])
    job.emitted, job.is_patched = emission.emit(
        job.programs, request.constant_methods, request.compile_config, config
    )
    job.programs = {method: job.emitted.exported_program(method) for method in job.programs}


@stage()
def patch(job: Job) -> None:
    """Mend what the emitter gets wrong."""
    emitted = emission.Emitted(job.emitted, job.state_users)
    for mend in PATCHES:
        job.is_patched |= mend(emitted)


@stage(ensures=[reads_back])
def serialize(job: Job) -> None:
    """Write the files. Until here they only refer to the weights, which the user may change later."""
    program, kernels = job.emitted.executorch_program, job.request.kernels
    job.pte, job.data_files = serialized(job.emitted, job.config, job.is_patched)
    needed = {plan.name: kernels_in(plan) for plan in program.execution_plan}
    job.facts |= {
        "planned_bytes": planned_bytes(program),
        "file_bytes": len(job.pte),
        "kernels": tuple(sorted(set().union(*needed.values()))),
        "missing_kernels": with_emitters_own(job.facts["missing_kernels"], needed, kernels),
    }
