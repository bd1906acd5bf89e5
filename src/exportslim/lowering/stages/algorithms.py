"""The stage that spends what is left of the budget for constants on faster algorithms."""

from exportslim.driver.context import Context
from exportslim.lowering.delegate.algorithms import best_within, offers_beyond
from exportslim.lowering.job import Job, stage
from exportslim.report import Report, units

_PASS = "convolutions"


@stage(is_optional=True, belongs_to=_PASS)
def choose_algorithms(job: Job) -> None:
    """Choose for all methods at once, since they share their weights and the budget."""
    delegate, budget = job.request.delegate, job.manager.budget
    assert delegate
    contexts = {
        piece: Context(job.editor(piece), job.target_of(piece))
        for piece, program in job.programs.items()
        if any(map(delegate.has_algorithms, program.graph.nodes))
    }
    for context in contexts.values():
        context.journal.begin(_PASS)
    if not (layers := delegate.algorithms(list(contexts.values()))):
        return
    spent, chosen = budget.spent, best_within(layers, budget.room)
    job.facts["growth_offers"] = offers_beyond(layers, chosen, spent)
    for alternatives, algorithm in zip(layers, chosen, strict=True):
        if algorithm:
            algorithm.apply()
            budget.spent += algorithm.growth
        else:
            best = max(alternatives, key=lambda each: each.saving)
            best.decline(f"{best.name} needs {units.size(best.growth)} more of max_constant_growth")
    for piece, context in contexts.items():
        journal, alive = context.journal, set(context.editor.nodes())
        job.add_report(
            piece, Report(context.target.name, journal.changes, journal.reasons_for(alive), []), None
        )
        job.programs[piece] = context.editor.finish_program()
