"""What stages ensure."""

from collections.abc import Iterator

from torch.export.graph_signature import InputKind
from torch.fx import Node

from exportslim.analysis.aliases import written_state
from exportslim.graph.control_flow import flow_of, nodes_at_any_depth
from exportslim.graph.nodes import operator_of
from exportslim.lowering.diagnostics.facts import delegates_of
from exportslim.lowering.executorch import private
from exportslim.lowering.flow.outlining import stand_ins
from exportslim.lowering.job import Job
from exportslim.ops import effects


def state_is_in_buffers(job: Job) -> bool:
    return not any(
        spec.kind is InputKind.CONSTANT_TENSOR and spec.target in written_state(program)
        for program in job.programs.values()
        for spec in program.graph_signature.input_specs
    )


def is_functional(job: Job) -> bool:
    return not any(operator_of(node) and effects.written_by(node) for node in _nodes(job))


def is_functional_for_own_delegate(job: Job) -> bool:
    return not job.request.delegate or is_functional(job)


def is_flat_for_own_delegate(job: Job) -> bool:
    return not job.request.delegate or not any(map(flow_of, _nodes(job)))


def is_edge(job: Job) -> bool:
    return all(program.dialect == "EDGE" for program in job.programs.values())


def has_kernels(job: Job) -> bool:
    """Whether the runtime can run every call. It fails for an operator that no rule rewrites."""
    return not any(map(job.request.kernels.problem, _nodes(job)))


def is_whole(job: Job) -> bool:
    has_stand_in = any(any(stand_ins(program.graph_module)) for program in job.programs.values())
    return job.programs.keys() == job.request.methods.keys() and not has_stand_in


def is_compiled(job: Job) -> bool:
    return all(delegate.processed_bytes for delegate in delegates_of(job.programs))


def reads_back(job: Job) -> bool:
    """Whether the file holds the instructions and the arenas that were emitted and patched."""
    programs = job.emitted.executorch_program, private.parsed(bytes(job.pte))
    emitted, read = (
        [(plan.chains[0].instructions, plan.non_const_buffer_sizes) for plan in program.execution_plan]
        for program in programs
    )
    return emitted == read


def _nodes(job: Job) -> Iterator[Node]:
    return (node for program in job.programs.values() for node in nodes_at_any_depth(program.graph_module))
