"""The two ways from a flat, optimized program to an edge program with its delegates."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.analysis.attention import attention_around
from exportslim.backends.registry import get_target, owner_of
from exportslim.backends.target import Monitor, Step, Target
from exportslim.driver.context import blamed_on
from exportslim.driver.manager import PassManager
from exportslim.errors import InputError
from exportslim.graph.dialect import Dialect
from exportslim.graph.nodes import operator_of
from exportslim.lowering.attention import bound_attention
from exportslim.lowering.delegate.partitioning import GuardedPartitioner, read_past_copies, takes_control_flow
from exportslim.lowering.legalize.conversions import with_conversions_decomposed
from exportslim.lowering.legalize.decomposition import (
    decomposed,
    fit_for_to_edge,
    functional,
    misleads_to_edge,
)
from exportslim.lowering.legalize.legalizer import Legalizer
from exportslim.lowering.request import Request
from exportslim.lowering.state.first_values import with_passed_on_state_copied
from exportslim.pipeline import schedule_for
from exportslim.report import Report, make_report


@dataclass
class Shared:
    """What the methods of one lowering have in common.

    Attributes:
        reports: Of each round of optimization, by method or body.
        recorded: Each edge program as it was just before delegation, if an ETRecord is wanted.
    """

    request: Request
    disabled: frozenset[str]
    manager: PassManager
    open_monitor: Callable[[Any], Monitor]
    reports: dict[str, list[Report]] = field(default_factory=dict)
    recorded: dict[str, ExportedProgram] = field(default_factory=dict)

    def optimized(
        self, piece: str, program: ExportedProgram, target: Target, stage: Dialect | None
    ) -> ExportedProgram:
        """Run a round of optimization, which the report counts under ``stage``, if there is one."""
        # A round may lack passes that the user's target has.
        known = {*schedule_for(target, ()).common, *target.extra_passes, *target.passes}
        result = self.manager.run(program, schedule_for(target, self.disabled & known))
        self._keep(piece, result.report, stage)
        return result.program

    def _keep(self, piece: str, report: Report, stage: Dialect | None) -> None:
        rounds = [replace(one, dialect=stage.value) for one in report.rounds] if stage else []
        self.reports.setdefault(piece, []).append(replace(report, rounds=rounds))

    def with_attention_bounded(
        self, piece: str, program: ExportedProgram, target: Target, stage: Dialect
    ) -> ExportedProgram:
        if not any(map(attention_around, program.graph.nodes)):
            return program
        editor = self.manager.editor(program)
        with blamed_on("attention", editor):
            bound_attention(editor, self.request.kernels)
        notes = editor.journal.changes, editor.journal.reasons_for(set(editor.nodes()))
        bounded = editor.finish_program()
        self._keep(piece, make_report(target, program.graph_module, bounded.graph_module, *notes), stage)
        return bounded

    def edge_round(self, piece: str, target: Target, stage: Dialect | None = Dialect.EDGE) -> "AsPass":
        """Decomposition leaves copies and constants that no earlier round could see."""

        def optimize(program: ExportedProgram) -> ExportedProgram:
            program = self.optimized(piece, program, target, stage)
            read_past_copies(program.graph)
            return with_passed_on_state_copied(program)

        return AsPass(optimize)

    def is_preserved(self, node: Node) -> bool:
        """Whether the user asked that the call stay whole."""
        return operator_of(node) in (self.request.compile_config.preserve_ops or ())

    def recording(self, piece: str) -> list["AsPass"]:
        def record(program: ExportedProgram) -> ExportedProgram:
            self.recorded[piece] = self.manager.editor(program).finish_program()
            return program

        return [AsPass(record)] if self.request.generate_etrecord else []


@dataclass(frozen=True)
class Plan:
    """The arguments of ``to_edge_transform_and_lower`` for one flat program."""

    program: ExportedProgram
    passes: list[Any]
    partitioners: list[Any]


class ByPartitioners:
    """ExecuTorch's route: all of a program goes to the edge dialect, where partitioners take their parts."""

    def __init__(self, shared: Shared, method: str):
        self._shared, self._method = shared, method
        self._target = shared.request.targets[method]
        self._owned = [(each, owner_of(each, self._target)) for each in shared.request.partitioners[method]]
        # Otherwise a partitioner or a pass may want a call as ``to_edge`` gives it.
        self._is_all_portable = not (
            self._owned or shared.request.transform_passes[method] or self._target.before_partitioning
        )

    def optimized(self, program: ExportedProgram) -> ExportedProgram:
        program = self._shared.optimized(self._method, program, self._target, Dialect.ATEN)
        return functional(program) if self._is_all_portable or misleads_to_edge(program) else program

    def takes_control_flow(self, program: ExportedProgram) -> bool:
        return takes_control_flow([each for each, owner in self._owned if owner.takes_control_flow], program)

    def plan(self, piece: str, program: ExportedProgram) -> Plan:
        shared, steps = self._shared, list(self._target.before_partitioning)
        for _, owner in self._owned:
            steps += [step for step in owner.before_partitioning if step not in steps]
        passes = [
            shared.edge_round(piece, self._target),
            *shared.request.transform_passes[self._method],
            *map(AsPass, steps),  # last, or a pass would take them for waste
            *shared.recording(piece),
        ]
        guarded = [
            GuardedPartitioner(each, owner, shared.open_monitor(owner.monitor) if owner.monitor else None)
            for each, owner in self._owned
        ]
        if self._is_all_portable:
            program = with_conversions_decomposed(program)
            program = decomposed(shared.manager.editor(program), shared.is_preserved, shared.request.kernels)
        elif misleads_to_edge(program):
            program = fit_for_to_edge(shared.manager.editor(program), shared.request.kernels)
        return Plan(program, passes, guarded)


class ByOwnDelegate:
    """The backend takes its regions in ATen, and only what is left goes to the edge dialect.

    If the user's passes or an ETRecord must see the whole edge program, the backend takes them from that.
    """

    def __init__(self, shared: Shared, method: str):
        self._shared, self._method = shared, method
        self._target = shared.request.targets[method]
        assert self._target.delegate
        self._delegate = self._target.delegate(self._target, shared.disabled)

    def optimized(self, program: ExportedProgram) -> ExportedProgram:
        target = self._delegate.early_target
        return functional(self._shared.optimized(self._method, program, target, Dialect.ATEN))

    def takes_control_flow(self, program: ExportedProgram) -> bool:
        return False

    def plan(self, piece: str, program: ExportedProgram) -> Plan:
        shared, delegate = self._shared, self._delegate

        def keeps(node: Node) -> bool:
            return delegate.keeps(node) or shared.is_preserved(node)

        program = decomposed(shared.manager.editor(program), keeps, shared.request.kernels)

        def partitioned(program: ExportedProgram, stage: Dialect = Dialect.EDGE) -> ExportedProgram:
            program = delegate.prepared(shared.manager.editor(program))
            program = shared.optimized(piece, program, delegate.late_target, stage)
            if "attention" in self._target.extra_passes - shared.disabled:
                program = shared.with_attention_bounded(piece, program, self._target, stage)
            return delegate.partitioned(shared.manager.editor(program))

        on_whole_program = [
            *shared.request.transform_passes[self._method],
            *map(AsPass, self._target.before_partitioning),
            *shared.recording(piece),
        ]
        leftover = replace(
            get_target("portable"), name=self._target.name, can_rewrite=self._target.can_rewrite
        )
        # The leftovers are a part of the program, so their counts compare with no other round's.
        last = [shared.edge_round(piece, leftover, stage=None), AsPass(delegate.compiled)]
        if not on_whole_program:
            return Plan(_for_portable_kernels(shared, partitioned(program, Dialect.CORE)), last, [])
        first = shared.edge_round(piece, delegate.early_target)
        return Plan(program, [first, *on_whole_program, AsPass(partitioned), *last], [])


def _for_portable_kernels(shared: Shared, program: ExportedProgram) -> ExportedProgram:
    """Decompose the calls that were kept whole for a delegate, which then left them."""
    editor = shared.manager.editor(with_conversions_decomposed(program))
    Legalizer(editor, shared.is_preserved, shared.request.kernels).legalize_all()
    return editor.finish_program()


Route = ByPartitioners | ByOwnDelegate


def route_for(shared: Shared, method: str) -> Route:
    return (ByOwnDelegate if shared.request.targets[method].delegate else ByPartitioners)(shared, method)


class AsPass(ExportedProgramPassBase):
    def __init__(self, step: Step):
        self._step = step

    def call(self, program: ExportedProgram) -> ExportedProgramPassResult:
        if not isinstance(result := self._step(program), ExportedProgram):
            raise InputError(f"The step {self._step!r} returned {result!r}. It must return a program.")
        return ExportedProgramPassResult(result, result is not program)
