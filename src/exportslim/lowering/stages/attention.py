"""The stages that rewrite attention for a backend that writes its own delegate."""

from collections.abc import Callable

from torch.export import ExportedProgram

from exportslim.analysis.attention import attention_around
from exportslim.driver.context import blamed_on
from exportslim.graph.dialect import Dialect
from exportslim.graph.editor import Editor
from exportslim.lowering import attention, padding
from exportslim.lowering.attention import blocks
from exportslim.lowering.job import Job, on_each_program, stage
from exportslim.lowering.kernels import Kernels
from exportslim.lowering.padding.masks import Masks
from exportslim.lowering.stages.optimization import decomposed_dialect
from exportslim.report import make_report

_MOST_PADDED_SCORES = 64 << 20  # Up to here, skipping the padding is worth more than a loop.


@stage(is_optional=True, belongs_to="attention")
@on_each_program
def loop_attention(job: Job, method: str) -> ExportedProgram:
    """Run attention in a loop over blocks of queries, where their dynamic number can be very large."""

    def loop(editor: Editor, kernels: Kernels) -> None:
        padded = {softmax for masks in Masks.of(editor) for softmax in masks.steps}
        found = blocks.too_long(editor.module.graph)
        chosen = [x for x in found if x.softmax not in padded or blocks.most_scores(x) > _MOST_PADDED_SCORES]
        blocks.loop_over_queries(editor, chosen)

    if not job.request.delegate or not blocks.too_long(job.programs[method].graph):
        return job.programs[method]
    return _around_attention(job, method, loop, None)


@stage(is_optional=True, belongs_to="attention")
@on_each_program
def skip_padding(job: Job, piece: str) -> ExportedProgram:
    """Compute only the positions of a padded input that are read."""
    return _around_attention(job, piece, padding.skip_padding, decomposed_dialect(job, piece))


@stage(is_optional=True, belongs_to="attention")
@on_each_program
def bound_attention(job: Job, piece: str) -> ExportedProgram:
    """Compute attention only where its mask lets it be read, and in tiles."""
    return _around_attention(job, piece, attention.bound_attention, decomposed_dialect(job, piece))


def _around_attention(
    job: Job, piece: str, rewrite: Callable[[Editor, Kernels], None], dialect: Dialect | None
) -> ExportedProgram:
    """Apply a rewrite to a program that has attention. Its counts go under ``dialect``, if there is one."""
    program, target = job.programs[piece], job.target_of(piece)
    if "attention" not in target.extra_passes or not any(map(attention_around, program.graph.nodes)):
        return program
    editor = job.editor(piece)
    with blamed_on(rewrite.__name__, editor):
        rewrite(editor, job.request.kernels)
    notes = editor.journal.changes, editor.journal.reasons_for(set(editor.nodes()))
    rewritten = editor.finish_program()
    report = make_report(target, program.graph_module, rewritten.graph_module, *notes)
    job.add_report(piece, report, dialect)
    return rewritten
