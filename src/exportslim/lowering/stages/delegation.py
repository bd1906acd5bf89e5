"""The stages that take programs to the edge dialect, and hand their parts to a backend."""

from torch.export import ExportedProgram

from exportslim.backends.registry import owner_of
from exportslim.errors import InputError
from exportslim.graph import strides
from exportslim.graph.nodes import tensors_of
from exportslim.lowering.delegate.calls import compile_calls, with_regions_called
from exportslim.lowering.delegate.partitioners import GuardedPartitioner, keeping, partitioned
from exportslim.lowering.executorch.edge import in_edge_dialect, transformed
from exportslim.lowering.job import Job, on_each_program, stage
from exportslim.lowering.legalize.formats import make_contiguous
from exportslim.lowering.stages.invariants import is_compiled, is_edge, is_functional
from exportslim.lowering.stages.optimization import optimized_in_edge
from exportslim.lowering.stages.state import state_for_the_runtime


@stage(ensures=[is_edge, is_functional])
@on_each_program
def to_edge(job: Job, piece: str) -> ExportedProgram:
    target = job.target_of(piece)
    partitioners = [keeping(owner_of(x, target).keeps, x) for x in job.partitioners_of(piece)]
    if target.library:
        partitioners.append(keeping(target.keeps))
    return in_edge_dialect(job.programs[piece], job.request.compile_config, partitioners)


@stage(ensures=[is_edge])
@on_each_program
def user_passes(job: Job, piece: str) -> ExportedProgram:
    program, passes = job.programs[piece], job.request.transform_passes[job.method_of(piece)]
    return transformed(program, passes, job.request.compile_config) if passes else program


@stage(ensures=[is_edge])
@on_each_program
def unify_formats(job: Job, piece: str) -> ExportedProgram:
    """Make all between the inputs and the results contiguous, for a backend that reads no other format."""
    program, is_needed = job.programs[piece], job.target_of(piece).needs_contiguous
    tensors = (x for node in program.graph.nodes for x in tensors_of(node))
    if not is_needed or all(map(strides.is_contiguous, tensors)) or not is_needed(program):
        return program
    make_contiguous(editor := job.editor(piece))
    # The passes leave a channels-last tensor alone, so there is more for them to do now.
    return optimized_in_edge(job, piece, editor.finish_program(), job.target_of(piece), None)


@stage(ensures=[is_edge])
@on_each_program
def backend_steps(job: Job, piece: str) -> ExportedProgram:
    """Run the backends' own steps, which a pass would take for waste."""
    program, target = job.programs[piece], job.target_of(piece)
    owners = [target, *(owner_of(each, target) for each in job.partitioners_of(piece))]
    for step in dict.fromkeys(step for owner in owners for step in owner.before_partitioning):
        if not isinstance(program := step(program), ExportedProgram):
            raise InputError(f"The step {step!r} returned {program!r}. It must return a program.")
        program = transformed(program, [], job.request.compile_config)
    return program


@stage(ensures=[is_edge])
@on_each_program
def select_kernels(job: Job, piece: str) -> ExportedProgram:
    """Put in the kernels of a backend's library, and remove the movement that they bring with them."""
    target = job.target_of(piece)
    if not target.library:
        return job.programs[piece]
    selected = target.library.select(job.programs[piece])
    return target.library.finish(optimized_in_edge(job, piece, selected, target, None))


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
    outside = state_for_the_runtime(job)

    def guarded(piece: str, partitioner: object) -> GuardedPartitioner:
        owner = owner_of(partitioner, job.target_of(piece))
        return GuardedPartitioner(partitioner, owner, job.monitors.of(owner), outside)

    partitioners = {x: [guarded(x, each) for each in job.partitioners_of(x)] for x in job.programs}
    job.programs = partitioned(job.programs, partitioners, job.request.compile_config)
