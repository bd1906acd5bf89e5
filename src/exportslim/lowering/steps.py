"""From exported programs to a ``.pte``: the order of the steps."""

from collections.abc import Collection
from dataclasses import replace

import torch
from executorch.exir import EdgeProgramManager, ExecutorchProgramManager, to_edge_transform_and_lower
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram

from exportslim.graph.editor import Editor
from exportslim.lowering import facts, private
from exportslim.lowering.arm.twins import SeparateTwins
from exportslim.lowering.arm.vela import VelaWatch
from exportslim.lowering.backends import belongs_to
from exportslim.lowering.flow.emission import resize_carries, with_operands_unplanned
from exportslim.lowering.flow.outlining import Piece, outline, with_control_flow_exposed
from exportslim.lowering.flow.stitching import stitch
from exportslim.lowering.flow.while_loops import close_loops
from exportslim.lowering.lowered import Lowered
from exportslim.lowering.partitioning import GuardedPartitioner, read_past_copies, takes_control_flow
from exportslim.lowering.request import Request
from exportslim.lowering.scales import with_wide_scales
from exportslim.lowering.softmax import ShieldSoftmax
from exportslim.lowering.state import default_backend_config, keep_initial_state, with_passed_on_state_copied
from exportslim.pipeline import Optimizer
from exportslim.report import Report, join_reports
from exportslim.report.lowering_facts import LoweringFacts

# For faults of a backend's own. They run last, or a pass would take them for waste.
_REPAIRS = {"arm": SeparateTwins, "xnnpack": ShieldSoftmax}


def lower_request(request: Request, disable: Collection[str]) -> Lowered:
    programs = {name: with_control_flow_exposed(program) for name, program in request.methods.items()}
    optimizer = Optimizer(request.target, disable, programs.values())
    results = {name: optimizer.run(program) for name, program in programs.items()}
    reports = {name: [result.report] for name, result in results.items()}

    methods = _cut_into_pieces(request, {name: result.program for name, result in results.items()})
    with VelaWatch() as vela:
        edge = _delegate(request, methods, optimizer, reports, vela)
        estimate = vela.collect(edge)

    # Emitting rewrites the graphs in place.
    partitions, undelegated = len(facts.delegates_of(edge)), facts.undelegated_in(edge)
    kept = {name: Editor(edge.exported_program(name)).finish_program() for name in programs}
    emitted, buffer = _emit(request, edge, has_bodies=any(method.calls for method in methods))

    found = LoweringFacts(
        partitions, undelegated, facts.planned_bytes(emitted.executorch_program), len(buffer)
    )
    if estimate:
        found = replace(found, npu_cycles=estimate.cycles, npu_sram_bytes=estimate.sram_bytes)
    report = join_reports(reports, found)
    return Lowered(buffer, private.external_data(emitted), kept, report, optimizer.target, optimizer.disabled)


def _cut_into_pieces(request: Request, programs: dict[str, ExportedProgram]) -> list[Piece]:
    outputs = [spec for program in programs.values() for spec in program.graph_signature.output_specs]
    written = frozenset(spec.target for spec in outputs if spec.target)
    programs = {name: with_wide_scales(program, written) for name, program in programs.items()}
    return [
        Piece(name, program, [])
        if takes_control_flow(request.partitioners[name], program)
        else outline(name, program, written)
        for name, program in programs.items()
    ]


def _delegate(
    request: Request,
    methods: list[Piece],
    optimizer: Optimizer,
    reports: dict[str, list[Report]],
    vela: VelaWatch,
) -> EdgeProgramManager:
    """Take every piece to the edge dialect and through its method's partitioners, and join them again."""
    programs, passes, partitioners = {}, {}, {}
    for method in methods:
        backends, asked = request.partitioners[method.name], request.transform_passes[method.name]
        last = [make() for name, make in _REPAIRS.items() if any(belongs_to(name, each) for each in backends)]
        for piece in method.with_bodies():
            programs[piece.name] = piece.program
            passes[piece.name] = [_SecondRound(optimizer, reports.setdefault(piece.name, [])), *asked, *last]
            partitioners[piece.name] = [GuardedPartitioner(backend, vela.watched) for backend in backends]
    edge = to_edge_transform_and_lower(
        private.TracedInTurn(programs), passes, partitioners, request.constant_methods, request.compile_config
    )
    if len(programs) == len(methods):
        return edge
    lowered = {name: edge.exported_program(name) for name in programs}
    whole = {method.name: stitch(method, lowered) for method in methods}
    return EdgeProgramManager(whole, request.constant_methods, edge.compile_config)


def _emit(
    request: Request, edge: EdgeProgramManager, has_bodies: bool
) -> tuple[ExecutorchProgramManager, bytes]:
    config = request.backend_config or default_backend_config(edge)
    for method in edge.methods:
        keep_initial_state(edge.exported_program(method))
    if not has_bodies:
        emitted = edge.to_executorch(config)
        return emitted, emitted.buffer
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
        return ExportedProgramPassResult(with_passed_on_state_copied(result.program), True)
