"""The stages that rewrite calls until a backend keeps each, or the runtime has a kernel for it."""

import functools

from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.graph.control_flow import nodes_at_any_depth
from exportslim.graph.nodes import operator_of
from exportslim.lowering.job import Job, on_each_program, stage
from exportslim.lowering.legalize import legalizer
from exportslim.lowering.legalize.constant_numbers import is_item, with_items_folded
from exportslim.lowering.legalize.conversions import with_conversions_decomposed
from exportslim.lowering.legalize.decomposition import (
    decomposed,
    fit_for_to_edge,
    legalized_leftovers,
    misleads_to_edge,
)
from exportslim.lowering.legalize.legality import Legality
from exportslim.lowering.legalize.lookups import with_quantized_lookups
from exportslim.lowering.legalize.scales import with_wide_scales
from exportslim.lowering.stages.invariants import (
    has_kernels,
    is_edge,
    is_functional,
    is_functional_for_own_delegate,
)


@stage()
@on_each_program
def fold_items(job: Job, method: str) -> ExportedProgram:
    """Replace each ``item`` of a constant by its number, which makes the sizes that follow from it static."""
    has_item = any(map(is_item, nodes_at_any_depth(job.programs[method].graph_module)))
    return with_items_folded(job.editor(method)) if has_item else job.programs[method]


@stage()
@on_each_program
def look_up_integers(job: Job, method: str) -> ExportedProgram:
    """Give quantized tables and scales the forms that the runtime's kernels take."""
    program = job.programs[method]
    if job.target_of(method).runs_on_host:
        program = with_quantized_lookups(program)
    return with_wide_scales(program, job.manager.written)


@stage(ensures=[is_functional_for_own_delegate])
@on_each_program
def legalize(job: Job, piece: str) -> ExportedProgram:
    """Decompose the calls that the backend does not want whole, if it is not for ``to_edge`` to do so."""
    delegate, program, kernels = job.request.delegate, job.programs[piece], job.request.kernels
    if delegate:
        return decomposed(job.editor(piece), lambda x: delegate.keeps(x) or _is_preserved(job, x), kernels)
    if is_decomposed_by_us(job, piece):
        editor = job.manager.editor(with_conversions_decomposed(program))
        return decomposed(editor, functools.partial(_is_preserved, job), kernels)
    return fit_for_to_edge(job.editor(piece), kernels) if misleads_to_edge(program) else program


@stage(ensures=[is_functional])
@on_each_program
def legalize_leftovers(job: Job, piece: str) -> ExportedProgram:
    """Decompose the calls that were kept whole for the delegate, which then left them."""
    editor = job.manager.editor(with_conversions_decomposed(job.programs[piece]))
    legalizer.legalize(editor, Legality(job.request.kernels, functools.partial(_is_preserved, job)))
    return editor.finish_program()


@stage(ensures=[is_edge, has_kernels])
@on_each_program
def legalize_edge(job: Job, piece: str) -> ExportedProgram:
    """Rewrite what no delegate took and the runtime has no kernel for."""
    return legal_in_edge(job, job.programs[piece])


def legal_in_edge(job: Job, program: ExportedProgram) -> ExportedProgram:
    keeps = functools.partial(_is_preserved, job)
    return legalized_leftovers(job.manager.editor(program), keeps, job.request.kernels) or program


def is_decomposed_by_us(job: Job, piece: str) -> bool:
    """Return False if a partitioner or a pass of the user's may want a call as ``to_edge`` gives it."""
    target = job.target_of(piece)
    has_passes = (
        job.request.transform_passes[job.method_of(piece)] or target.before_partitioning or target.library
    )
    return bool(job.request.delegate) or not (job.partitioners_of(piece) or has_passes)


def _is_preserved(job: Job, node: Node) -> bool:
    """Return whether the user asked that the call stay whole."""
    return operator_of(node) in (job.request.compile_config.preserve_ops or ())
