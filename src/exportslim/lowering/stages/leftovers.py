"""The stage that offers what a partitioner left to a second backend, which writes its own delegate."""

from dataclasses import replace

from torch.export import ExportedProgram

from exportslim.backends.timing import portable_time
from exportslim.lowering.delegate.calls import compile_calls, with_regions_called
from exportslim.lowering.executorch.operators import delegate_calls
from exportslim.lowering.job import Job, on_each_program, stage
from exportslim.lowering.kernels import needs_kernel
from exportslim.lowering.stages.invariants import is_compiled, is_edge
from exportslim.lowering.stages.legalization import legal_in_edge
from exportslim.lowering.stages.optimization import optimized_for_delegate, optimized_for_kernels
from exportslim.ops.work import Kind, Work, work_of


@stage(ensures=[is_edge, is_compiled], is_optional=True)
@on_each_program
def delegate_leftovers(job: Job, piece: str) -> ExportedProgram:
    """Delegate what the second backend runs sooner than the kernels do, if that takes no more calls."""
    if (second := job.request.second_target) is None:
        return job.programs[piece]
    first, delegate = job.target_of(piece), second.delegate
    assert delegate
    if sum(map(portable_time, _left_in(job.programs[piece]))) <= delegate.call_cost:
        return job.programs[piece]
    program, reports = legal_in_edge(job, job.programs[piece]), list(job.reports[piece])
    target = replace(second, name=first.name, can_rewrite=first.can_rewrite)
    tried = optimized_for_delegate(job, piece, program, target, None)
    tried = optimized_for_kernels(job, piece, with_regions_called(job.manager.editor(tried), delegate))
    compile_calls(tried, delegate)
    tried = legal_in_edge(job, tried)
    before, after = (len(delegate_calls(each.graph_module)) for each in (program, tried))
    if before < after and after + len(_left_in(tried)) <= before + len(_left_in(program)):
        return tried
    job.reports[piece] = reports
    return program


def _left_in(program: ExportedProgram) -> list[Work]:
    works = map(work_of, filter(needs_kernel, program.graph.nodes))
    return [work for work in works if work and work.kind is not Kind.VIEW]
