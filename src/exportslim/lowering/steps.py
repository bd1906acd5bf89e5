"""From exported programs to a ``.pte``: the order of the steps."""

from collections.abc import Collection

from executorch.exir import to_edge_transform_and_lower
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram

from exportslim.lowering import facts
from exportslim.lowering.lowered import Lowered
from exportslim.lowering.request import Request
from exportslim.pipeline import Optimizer
from exportslim.report.lowering_facts import LoweringFacts


def lower_request(request: Request, disable: Collection[str]) -> Lowered:
    optimizer = Optimizer(request.target, disable, request.methods.values())
    first = {name: optimizer.run(method) for name, method in request.methods.items()}
    edge = to_edge_transform_and_lower(
        {name: result.program for name, result in first.items()},
        transform_passes={name: [_SecondRound(optimizer), *request.transform_passes[name]] for name in first},
        partitioner=request.partitioners,
        constant_methods=request.constant_methods,
        compile_config=request.compile_config,
    )
    partitions, undelegated = facts.count_partitions(edge), facts.find_undelegated(edge)
    emitted = edge.to_executorch(request.backend_config)
    learned = LoweringFacts(
        partitions, undelegated, facts.planned_bytes(emitted.executorch_program), len(emitted.buffer)
    )
    report = next(iter(first.values())).report
    return Lowered(emitted.buffer, report, learned, optimizer.target, optimizer.disabled)


class _SecondRound(ExportedProgramPassBase):
    def __init__(self, optimizer: Optimizer):
        self._optimizer = optimizer

    def call(self, program: ExportedProgram) -> ExportedProgramPassResult:
        return ExportedProgramPassResult(self._optimizer.run(program).program, True)
