"""What ``lower`` returns for a job whose stages are done."""

from exportslim.lowering.diagnostics.kernels import warnings_of
from exportslim.lowering.executorch.etrecord import make_etrecord
from exportslim.lowering.job import Job
from exportslim.lowering.lowered import Lowered
from exportslim.report import join_reports
from exportslim.report.lowering_facts import LoweringFacts


def result_of(job: Job) -> tuple[Lowered, list[str]]:
    """Return the result, and the warnings for the user."""
    request, facts = job.request, LoweringFacts(**job.facts, stage_seconds=job.seconds)
    record = (
        make_etrecord(request.methods, job.recorded, job.emitted, request.compile_config)
        if request.generate_etrecord
        else None
    )
    report = join_reports(job.reports, facts)
    lowered = Lowered(
        job.pte, job.data_files, job.edge_programs, report, request.target, request.disabled, record
    )
    return lowered, [*job.warnings, *warnings_of(facts)]
