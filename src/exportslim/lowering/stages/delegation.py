"""The stages that take programs to the edge dialect, and hand their parts to a backend."""

from collections.abc import Callable

from torch.export import ExportedProgram

from exportslim.analysis.attention import attention_around
from exportslim.backends.registry import owner_of
from exportslim.driver.context import blamed_on
from exportslim.errors import InputError
from exportslim.graph.editor import Editor
from exportslim.lowering import attention, padding
from exportslim.lowering.delegate.calls import compile_calls, with_regions_called
from exportslim.lowering.delegate.partitioners import GuardedPartitioner, partitioned
from exportslim.lowering.executorch.edge import in_edge_dialect, transformed
from exportslim.lowering.job import Job, on_each_program, stage
from exportslim.lowering.kernels import Kernels
from exportslim.lowering.stages.invariants import is_compiled, is_edge, is_functional
from exportslim.lowering.stages.optimization import decomposed_dialect
from exportslim.report import make_report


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


@stage(is_optional=True, belongs_to="attention")
@on_each_program
def skip_padding(job: Job, piece: str) -> ExportedProgram:
    """Compute only the positions of a padded input that are read."""
    return _around_attention(job, piece, padding.skip_padding)


@stage(is_optional=True, belongs_to="attention")
@on_each_program
def bound_attention(job: Job, piece: str) -> ExportedProgram:
    """Compute attention only where its mask lets it be read, and in tiles."""
    return _around_attention(job, piece, attention.bound_attention)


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


def _around_attention(job: Job, piece: str, rewrite: Callable[[Editor, Kernels], None]) -> ExportedProgram:
    """Apply a rewrite that brings in sizes from data. To the passes those would be barriers."""
    program, target = job.programs[piece], job.target_of(piece)
    if "attention" not in target.extra_passes or not any(map(attention_around, program.graph.nodes)):
        return program
    editor = job.editor(piece)
    with blamed_on(rewrite.__name__, editor):
        rewrite(editor, job.request.kernels)
    notes = editor.journal.changes, editor.journal.reasons_for(set(editor.nodes()))
    rewritten = editor.finish_program()
    report = make_report(target, program.graph_module, rewritten.graph_module, *notes)
    job.add_report(piece, report, decomposed_dialect(job, piece))
    return rewritten
