"""The stages for mixtures of experts."""

from torch.export import ExportedProgram

from exportslim.driver.context import blamed_on
from exportslim.lowering import experts
from exportslim.lowering.experts import routing
from exportslim.lowering.experts.picks import may_pick
from exportslim.lowering.job import Job, on_each_program, stage
from exportslim.report import make_report


@stage()
@on_each_program
def split_experts(job: Job, method: str) -> ExportedProgram:
    """Give each expert of a mixture layers of its own, however the model writes them."""
    target, kernels = job.target_of(method), job.request.kernels
    delegate = job.request.delegate if experts.can_route(kernels, job.request.disabled) else None
    return experts.with_experts_split(job.programs[method], job.manager, target, kernels, delegate)


@stage(is_optional=True)
@on_each_program
def route_experts(job: Job, piece: str) -> ExportedProgram:
    """Run each expert on its own tokens alone."""
    program, request = job.programs[piece], job.request
    assert request.delegate
    if not any(map(may_pick, program.graph.nodes)) or not experts.can_route(
        request.kernels, request.disabled
    ):
        return program
    editor = job.editor(piece)
    with blamed_on("route_experts", editor):
        routing.route_experts(editor, request.delegate)
    notes = editor.journal.changes, editor.journal.reasons_for(set(editor.nodes()))
    routed = editor.finish_program()
    job.add_report(
        piece, make_report(job.target_of(piece), program.graph_module, routed.graph_module, *notes), None
    )
    return routed
