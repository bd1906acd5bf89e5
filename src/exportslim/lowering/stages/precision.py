"""The stage for programs in 16-bit floats."""

from exportslim.graph.journal import label_of
from exportslim.lowering.job import Job, stage
from exportslim.lowering.legalize.decomposition import without_writes
from exportslim.lowering.precision import tables, widening
from exportslim.lowering.stages.state import may_store_otherwise


@stage(is_optional=True)
def widen(job: Job) -> None:
    """Compute in float32 what the delegate has no kernels for, and leave the weights in their 16 bits."""
    if not job.request.delegate:
        return
    dtypes, programs = job.request.delegate.widened_dtypes, job.programs.values()
    if any(widening.computes_in(program, dtypes) for program in programs):
        if obstacle := next(filter(None, map(widening.obstacle_to_widening, programs)), None):
            job.warnings.append(
                f"The program computes in 16 bits on slow kernels, since {label_of(obstacle)} reads memory "
                "and not values. Export it in float32 for speed."
            )
            return
        state = job.manager.written if may_store_otherwise(job) else ()
        for method in job.programs:
            job.programs[method] = widening.widened(
                job.manager.editor(without_writes(job.programs[method], job.manager, job.target_of(method))),
                dtypes,
                state,
            )
    for method, program in job.programs.items():
        if tables.has_lookup_in_widened_table(program):
            job.programs[method] = tables.with_rows_widened(job.editor(method))
