"""From exported programs to a ``.pte``: the order of the steps."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from executorch.exir import EdgeProgramManager, ExecutorchProgramManager
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.backends.target import Monitor
from exportslim.driver.manager import PassManager
from exportslim.graph import sizes
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import tensors_of
from exportslim.lowering import diagnostics, private
from exportslim.lowering.diagnostics import facts
from exportslim.lowering.diagnostics.failures import explained
from exportslim.lowering.executorch.edge import to_edge_and_delegate
from exportslim.lowering.executorch.emission import emit
from exportslim.lowering.flow.outlining import Piece, outline, with_control_flow_exposed
from exportslim.lowering.flow.stitching import stitch
from exportslim.lowering.kernels import kernels_in
from exportslim.lowering.legalize.decomposition import legalized_leftovers, with_loops, with_wrappers_inlined
from exportslim.lowering.legalize.lookups import with_quantized_lookups, with_subclasses_unwrapped
from exportslim.lowering.legalize.rules.recurrent import RECURRENT_LAYERS
from exportslim.lowering.legalize.scales import with_wide_scales
from exportslim.lowering.lowered import Lowered
from exportslim.lowering.prepare.external import with_chosen_weights_tagged, with_tagged_weights_chosen
from exportslim.lowering.request import Request
from exportslim.lowering.routes import Plan, Route, Shared, route_for
from exportslim.lowering.state.sharing import with_state_in_buffers
from exportslim.lowering.state.storage import (
    is_state_hidden,
    with_state_in_rows,
    with_state_permuted,
    with_state_split,
)
from exportslim.pipeline import schedule_for
from exportslim.report import join_reports
from exportslim.report.lowering_facts import LoweringFacts, SlowFallback
from exportslim.report.tally import Tally


def lower_request(request: Request, disable: Collection[str], **manager_options: Any) -> Lowered:
    schedules = [schedule_for(target, disable) for target in request.targets.values()]
    with _Monitors() as monitors, explained("lower the program", request.methods.values()):
        programs = with_state_in_buffers({name: _prepared(request, name) for name in request.methods})
        may_store_state_otherwise = _may_store_state_otherwise(request, schedules[0].disabled)
        programs = with_state_split(programs) if may_store_state_otherwise else programs
        config = with_tagged_weights_chosen(request.backend_config, list(programs.values()))
        request = replace(request, backend_config=config)
        manager = PassManager(programs.values(), **manager_options)
        shared = Shared(request, schedules[0].disabled, manager, monitors.opened)
        routes = {name: route_for(shared, name) for name in programs}
        optimized = {name: routes[name].optimized(program) for name, program in programs.items()}
        if may_store_state_otherwise:
            optimized = with_state_in_rows(manager, with_state_permuted(manager, optimized))
        methods = [_pieces(shared, routes[name], name, program) for name, program in optimized.items()]
        plans = {
            piece.name: routes[method.name].plan(piece.name, piece.program)
            for method in methods
            for piece in method.with_bodies()
        }
        edge = _delegated(shared, methods, plans)
        delegates = facts.delegates_of(edge)
        estimates = monitors.facts(delegates)

    # Emitting rewrites the graphs in place.
    undelegated = facts.undelegated_in(edge)
    kept = {name: Editor(edge.exported_program(name)).finish_program() for name in programs}
    missing = diagnostics.missing_kernels(kept, request.kernels)
    with explained("emit the program", kept.values()):
        emitted, buffer = emit(request, edge, has_bodies=any(method.calls for method in methods))

    needed = {plan.name: kernels_in(plan) for plan in emitted.executorch_program.execution_plan}
    found = LoweringFacts(
        len(delegates),
        undelegated,
        facts.planned_bytes(emitted.executorch_program),
        len(buffer),
        delegate_bytes=facts.delegate_bytes(delegates),
        kernels=tuple(sorted(set().union(*needed.values()))),
        missing_kernels=diagnostics.with_emitters_own(missing, needed, request.kernels),
        slow_fallbacks=tuple(_slow_fallbacks(shared, kept)),
    )
    diagnostics.warn_of(found)
    report = join_reports(shared.reports, replace(found, **estimates))
    record = _etrecord(shared, emitted) if request.generate_etrecord else None
    return Lowered(
        buffer, private.external_data(emitted), kept, report, schedules[0].target, shared.disabled, record
    )


def _prepared(request: Request, method: str) -> ExportedProgram:
    def is_left_to_partitioners(node: Node) -> bool:
        """A backend may take a recurrent layer whole or unrolled, and few take a loop."""
        is_static = all(sizes.is_static(*result.shape) for result in tensors_of(node))
        return bool(request.partitioners[method]) and node.target in RECURRENT_LAYERS and is_static

    program = with_subclasses_unwrapped(request.methods[method])
    program = with_wrappers_inlined(with_chosen_weights_tagged(program, request.backend_config))
    return with_control_flow_exposed(with_loops(program, is_left_to_partitioners, request.kernels))


def _may_store_state_otherwise(request: Request, disabled: frozenset[str]) -> bool:
    """Only the route of our own delegates has functional methods early enough."""
    is_own = all(target.delegate for target in request.targets.values())
    return is_own and "layout" not in disabled and is_state_hidden(request.backend_config)


def _pieces(shared: Shared, route: Route, name: str, program: ExportedProgram) -> Piece:
    written = frozenset(shared.manager.written)
    if shared.request.targets[name].runs_on_host:
        program = with_quantized_lookups(program)
    program = with_wide_scales(program, written)
    return Piece(name, program, []) if route.takes_control_flow(program) else outline(name, program, written)


def _delegated(shared: Shared, methods: list[Piece], plans: dict[str, Plan]) -> EdgeProgramManager:
    """Take every piece to the edge dialect with its delegates, and join each method's pieces again."""
    request = shared.request
    edge = to_edge_and_delegate(request, plans)
    pieces = {name: edge.exported_program(name) for name in plans}
    legalized = {
        name: legal
        for name, piece in pieces.items()
        if (legal := legalized_leftovers(shared.manager.editor(piece), shared.is_preserved, request.kernels))
    }
    if len(plans) == len(methods) and not legalized:
        return edge
    pieces |= legalized
    whole = {method.name: stitch(method, pieces) for method in methods}
    return EdgeProgramManager(whole, request.constant_methods, edge.compile_config)


def _slow_fallbacks(shared: Shared, programs: Mapping[str, ExportedProgram]) -> Iterator[SlowFallback]:
    for method, program in programs.items():
        if shared.request.targets[method].delegate or shared.request.partitioners[method]:
            whole = sum(shared.reports[method][0].rounds[0].after.values(), Tally())
            yield from diagnostics.slow_fallbacks(method, program, whole)


def _etrecord(shared: Shared, emitted: ExecutorchProgramManager) -> Any:
    from executorch.devtools.etrecord import ETRecord

    methods = shared.request.methods
    record = ETRecord()
    record.add_exported_program(methods)
    recorded = {name: shared.recorded[name] for name in methods}
    record.add_edge_dialect_program(
        EdgeProgramManager(recorded, compile_config=shared.request.compile_config)
    )
    record.add_executorch_program(emitted)
    return record


class _Monitors(contextlib.ExitStack):
    """Opens each backend's monitor once, and only if one of its partitioners runs."""

    def __init__(self) -> None:
        super().__init__()
        self._open: dict[Any, Monitor] = {}

    def opened(self, make: Any) -> Monitor:
        if make not in self._open:
            self._open[make] = self.enter_context(make())
        return self._open[make]

    def facts(self, delegates: list[Any]) -> dict[str, Any]:
        return {name: value for each in self._open.values() for name, value in each.facts(delegates).items()}
