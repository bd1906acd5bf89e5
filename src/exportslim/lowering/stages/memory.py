"""The stages for a target on which memory decides."""

from torch.export import ExportedProgram

from exportslim.errors import summary_of
from exportslim.graph.nodes import placeholders
from exportslim.lowering.baseline import by_stock
from exportslim.lowering.delegate.partitioners import Monitors
from exportslim.lowering.job import Job, on_each_program, stage
from exportslim.lowering.memory.order import order_for_least_peak
from exportslim.report.lowering_facts import StockFacts


@stage(is_optional=True)
@on_each_program
def order_calls(job: Job, piece: str) -> ExportedProgram:
    """Order the calls for the least peak of memory."""
    program = job.programs[piece]
    if not job.target_of(piece).saves_memory:
        return program
    editor, given = job.editor(piece), program.graph_signature.user_inputs
    graph = editor.module.graph
    inputs = [node for node in placeholders(graph) if node.name in given]
    state = [node for node in placeholders(graph) if editor.state_name(node) in job.manager.written]
    return editor.finish_program() if order_for_least_peak(graph, inputs, state) else program


@stage(is_optional=True)
def compare_with_stock(job: Job) -> None:
    """Lower the program as ExecuTorch ships it too, for the report. That may fail where we did not."""
    if not job.request.target.saves_memory:
        return
    with Monitors() as monitors:
        try:
            job.facts["stock"] = by_stock(job.request, monitors).facts
        except Exception as error:
            job.facts["stock"] = StockFacts(failure=summary_of(error))
