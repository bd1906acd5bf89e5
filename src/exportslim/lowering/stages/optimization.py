"""The stages that run the optimizer, each for the target that will run what it sees."""

from dataclasses import replace

from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.backends.registry import get_target
from exportslim.backends.target import Target
from exportslim.graph.dialect import Dialect
from exportslim.lowering.delegate.partitioners import read_past_copies
from exportslim.lowering.job import Job, on_each_program, stage
from exportslim.lowering.legalize.decomposition import functional, misleads_to_edge
from exportslim.lowering.stages.invariants import is_edge, is_functional_for_own_delegate
from exportslim.lowering.stages.legalization import is_decomposed_by_us
from exportslim.lowering.state.write_backs import with_passed_on_state_copied
from exportslim.pipeline import pass_names_of, schedule_for


@stage(ensures=[is_functional_for_own_delegate])
@on_each_program
def optimize(job: Job, method: str) -> ExportedProgram:
    """Optimize in ATen, while attention and linear layers are still single calls."""
    program = _optimized(job, method, job.programs[method], job.target_of(method), Dialect.ATEN)
    return functional(program) if is_decomposed_by_us(job, method) or misleads_to_edge(program) else program


@stage()
@on_each_program
def optimize_for_delegate(job: Job, piece: str) -> ExportedProgram:
    """Optimize the decomposed program, with the passes that bring its calls into the delegate's forms."""
    dialect = decomposed_dialect(job, piece)
    return optimized_for_delegate(job, piece, job.programs[piece], job.target_of(piece), dialect)


@stage(ensures=[is_edge])
@on_each_program
def optimize_edge(job: Job, piece: str) -> ExportedProgram:
    """Remove the copies and constants that the conversion left, which no earlier round could see."""
    return optimized_in_edge(job, piece, job.programs[piece], job.target_of(piece), Dialect.EDGE)


@stage(ensures=[is_edge])
@on_each_program
def optimize_leftovers(job: Job, piece: str) -> ExportedProgram:
    """Optimize what the delegate left, for the portable kernels. Its counts compare with no other round's."""
    return optimized_for_kernels(job, piece, job.programs[piece])


def optimized_for_delegate(
    job: Job, piece: str, program: ExportedProgram, target: Target, dialect: Dialect | None
) -> ExportedProgram:
    delegate, editor = target.delegate, job.manager.editor(program)
    assert delegate

    def can_rewrite(node: Node) -> bool:
        return not delegate.is_pinned(node) and (target.can_rewrite is None or target.can_rewrite(node))

    delegate.prepare(editor)
    late = replace(target, passes={**delegate.passes, **target.passes}, can_rewrite=can_rewrite)
    return _optimized(job, piece, editor.finish_program(), late, dialect)


def optimized_for_kernels(job: Job, piece: str, program: ExportedProgram) -> ExportedProgram:
    target = job.target_of(piece)
    portable = replace(get_target("portable"), name=target.name, can_rewrite=target.can_rewrite)
    return optimized_in_edge(job, piece, program, portable, None)


def decomposed_dialect(job: Job, piece: str) -> Dialect:
    return Dialect.EDGE if job.programs[piece].dialect == "EDGE" else Dialect.CORE


def optimized_in_edge(
    job: Job, piece: str, program: ExportedProgram, target: Target, dialect: Dialect | None
) -> ExportedProgram:
    program = _optimized(job, piece, program, target, dialect)
    read_past_copies(program.graph)
    program.graph_module.recompile()
    return with_passed_on_state_copied(program)


def _optimized(
    job: Job, piece: str, program: ExportedProgram, target: Target, dialect: Dialect | None
) -> ExportedProgram:
    disabled = job.request.disabled.intersection(pass_names_of(target))
    result = job.manager.run(program, schedule_for(target, disabled))
    job.add_report(piece, result.report, dialect)
    return result.program
