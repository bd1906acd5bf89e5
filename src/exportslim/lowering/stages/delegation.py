"""The stages that take programs to the edge dialect, and hand their parts to a backend."""

from torch.export import ExportedProgram

from exportslim.backends.registry import owner_of
from exportslim.errors import InputError
from exportslim.lowering.delegate.calls import compile_calls, with_regions_called
from exportslim.lowering.delegate.partitioners import GuardedPartitioner, partitioned
from exportslim.lowering.executorch.edge import in_edge_dialect, transformed
from exportslim.lowering.job import Job, on_each_program, stage
from exportslim.lowering.stages.invariants import is_compiled, is_edge, is_functional


@stage(ensures=[is_edge, is_functional])
@on_each_program
def to_edge(job: Job, piece: str) -> ExportedProgram:
    return in_edge_dialect(job.programs[piece], job.request.compile_config, job.partitioners_of(piece))


@stage(ensures=[is_edge])
@on_each_program
def user_passes(job: Job, piece: str) -> ExportedProgram:
    """Run ``transform_passes``, and then the backends' own steps, which a pass would take for waste."""
    program, target = job.programs[piece], job.target_of(piece)
    owners = [target, *(owner_of(each, target) for each in job.partitioners_of(piece))]
    if passes := job.request.transform_passes[job.method_of(piece)]:
        program = transformed(program, passes, job.request.compile_config)
    for step in dict.fromkeys(step for owner in owners for step in owner.before_partitioning):
        if not isinstance(program := step(program), ExportedProgram):
            raise InputError(f"The step {step!r} returned {program!r}. It must return a program.")
        program = transformed(program, [], job.request.compile_config)
    return program


@stage()
def record(job: Job) -> None:
    """Keep a copy of each method in the edge dialect for an ETRecord, before any of it is delegated."""
    for method in job.request.methods if job.request.generate_etrecord else ():
        copy = job.editor(method).finish_program()
        is_converted = copy.dialect == "EDGE"
        job.recorded[method] = copy if is_converted else in_edge_dialect(copy, job.request.compile_config)


@stage()
@on_each_program
def partition(job: Job, piece: str) -> ExportedProgram:
    """Put a call of the delegate in the place of each region that the backend takes."""
    assert job.request.delegate
    return with_regions_called(job.editor(piece), job.request.delegate)


@stage(ensures=[is_compiled])
def compile_delegates(job: Job) -> None:
    assert job.request.delegate
    for program in job.programs.values():
        compile_calls(program, job.request.delegate)


@stage(ensures=[is_edge, is_compiled])
def run_partitioners(job: Job) -> None:
    """Have ExecuTorch's partitioners take their parts, and their backends compile them."""

    def guarded(piece: str, partitioner: object) -> GuardedPartitioner:
        owner = owner_of(partitioner, job.target_of(piece))
        return GuardedPartitioner(partitioner, owner, job.monitors.of(owner))

    partitioners = {x: [guarded(x, each) for each in job.partitioners_of(x)] for x in job.programs}
    job.programs = partitioned(job.programs, partitioners, job.request.compile_config)
