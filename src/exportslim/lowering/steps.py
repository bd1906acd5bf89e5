"""From exported programs to a ``.pte``: the order of the steps."""

from collections.abc import Collection

import torch
from executorch.exir import (
    EdgeProgramManager,
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
    to_edge_transform_and_lower,
)
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram

from exportslim.lowering import facts, private
from exportslim.lowering.flow.emission import resize_carries, with_operands_unplanned
from exportslim.lowering.flow.outlining import Piece, outline, with_control_flow_exposed
from exportslim.lowering.flow.stitching import stitch
from exportslim.lowering.flow.while_loops import close_loops
from exportslim.lowering.lowered import Lowered
from exportslim.lowering.partitioning import GuardedPartitioner, read_past_copies, takes_control_flow
from exportslim.lowering.request import Request
from exportslim.pipeline import Optimizer
from exportslim.report import Report, join_reports


def lower_request(request: Request, disable: Collection[str]) -> Lowered:
    programs = {name: with_control_flow_exposed(program) for name, program in request.methods.items()}
    optimizer = Optimizer(request.target, disable, programs.values())
    results = {name: optimizer.run(program) for name, program in programs.items()}
    reports = {name: [result.report] for name, result in results.items()}

    methods = _cut_into_pieces(request, {name: result.program for name, result in results.items()})
    edge = _delegate(request, methods, optimizer, reports)
    placement = facts.placement_of(edge)
    has_bodies = any(method.calls for method in methods)
    emitted, buffer = (_emit_with_bodies if has_bodies else _emit)(edge, request.backend_config)
    report = join_reports(reports, facts.completed(placement, emitted.executorch_program, buffer))
    return Lowered(buffer, private.external_data(emitted), report, optimizer.target, optimizer.disabled)


def _cut_into_pieces(request: Request, programs: dict[str, ExportedProgram]) -> list[Piece]:
    outputs = [spec for program in programs.values() for spec in program.graph_signature.output_specs]
    written = frozenset(spec.target for spec in outputs if spec.target)
    return [
        Piece(name, program, [])
        if request.names_partitioners and takes_control_flow(request.partitioners[name], program)
        else outline(name, program, written)
        for name, program in programs.items()
    ]


def _delegate(
    request: Request, methods: list[Piece], optimizer: Optimizer, reports: dict[str, list[Report]]
) -> EdgeProgramManager:
    """Take every piece to the edge dialect and through its method's partitioners, and join them again."""
    programs, passes, partitioners = {}, {}, {}
    for method in methods:
        for piece in method.with_bodies():
            second_round = _SecondRound(optimizer, reports.setdefault(piece.name, []))
            programs[piece.name] = piece.program
            passes[piece.name] = [second_round, *request.transform_passes[method.name]]
            partitioners[piece.name] = list(map(GuardedPartitioner, request.partitioners[method.name]))
    edge = to_edge_transform_and_lower(
        programs, passes, partitioners, request.constant_methods, request.compile_config
    )
    if len(programs) == len(methods):
        return edge
    lowered = {name: edge.exported_program(name) for name in programs}
    whole = {method.name: stitch(method, lowered) for method in methods}
    return EdgeProgramManager(whole, request.constant_methods, edge.compile_config)


def _emit(
    edge: EdgeProgramManager, config: ExecutorchBackendConfig
) -> tuple[ExecutorchProgramManager, bytes]:
    emitted = edge.to_executorch(config)
    return emitted, emitted.buffer


def _emit_with_bodies(
    edge: EdgeProgramManager, config: ExecutorchBackendConfig
) -> tuple[ExecutorchProgramManager, bytes]:
    with torch.no_grad():  # or retracing a loop would trace its backward pass too
        emitted = edge.to_executorch(with_operands_unplanned(config))
    plans = emitted.executorch_program.execution_plan
    edits = [edit(plan) for plan in plans for edit in (close_loops, resize_carries)]
    return emitted, private.serialize_again(emitted, config) if any(edits) else emitted.buffer


class _SecondRound(ExportedProgramPassBase):
    """Decomposition leaves copies and constants that the first round could not see."""

    def __init__(self, optimizer: Optimizer, reports: list[Report]):
        self._optimizer, self._reports = optimizer, reports

    def call(self, program: ExportedProgram) -> ExportedProgramPassResult:
        result = self._optimizer.run(program)
        self._reports.append(result.report)
        read_past_copies(result.program.graph)
        return ExportedProgramPassResult(result.program, True)
