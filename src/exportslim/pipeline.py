"""The order of passes, and nothing else."""

import functools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from torch.export import ExportedProgram

from exportslim.analysis.aliases import written_state
from exportslim.analysis.limits import check_limits
from exportslim.errors import InputError
from exportslim.graph.copying import same_structure
from exportslim.graph.editor import Editor
from exportslim.graph.journal import Note
from exportslim.graph.nodes import output_node
from exportslim.graph.signature import check_is_program
from exportslim.passes import delegation, functionalization
from exportslim.passes.attention import open_attention
from exportslim.passes.budget import Budget
from exportslim.passes.chains import collapse_chains
from exportslim.passes.channel_order import fold_channel_order
from exportslim.passes.context import Context, blamed_on
from exportslim.passes.control_flow import simplify_control_flow, unroll_loops_over_weights
from exportslim.passes.dead_code import remove_dead_code
from exportslim.passes.duplicates import fuse_duplicates
from exportslim.passes.folding import fold_constants
from exportslim.passes.joins import simplify_joins
from exportslim.passes.layout import propagate_layout
from exportslim.passes.no_ops import remove_no_ops
from exportslim.passes.repeats import regroup_repeats
from exportslim.passes.requantization import drop_requantization, wrap_integer_movement
from exportslim.passes.settling import Settling
from exportslim.passes.settling.results import Promise, promises_across_retracing, promises_of
from exportslim.passes.slices import propagate_slices
from exportslim.passes.softmax import shield_softmaxes
from exportslim.passes.space_to_depth import fold_space_to_depth
from exportslim.report import Report, make_report
from exportslim.targets import Target, get_target

Pass = Callable[[Context], None]

# Cheap clean-ups come first, so that the global passes see small graphs.
PASSES: dict[str, Pass] = {
    "dead_code": remove_dead_code,
    "no_ops": remove_no_ops,
    "requantization": drop_requantization,
    "duplicates": fuse_duplicates,
    "folding": fold_constants,
    "control_flow": simplify_control_flow,
    "joins": simplify_joins,
    "chains": collapse_chains,
    "space_to_depth": fold_space_to_depth,
    "slices": propagate_slices,
    "layout": propagate_layout,
    "channel_order": fold_channel_order,
    "repeats": regroup_repeats,
}
# Each runs only for a target that names it. They take operators apart, so the others go first.
EXTRA_PASSES: dict[str, Pass] = {
    "unrolling": unroll_loops_over_weights,
    "attention": open_attention,
    "convolutions": delegation.respell_convolutions,
    "norms": delegation.respell_norms,
    "arithmetic": delegation.respell_arithmetic,
    "movement": delegation.respell_movement,
    "softmax": shield_softmaxes,
}
PASS_NAMES = (*PASSES, *EXTRA_PASSES)

_MOST_SETTLINGS = 4
_NOT_WORTH_IT = (
    "nothing was changed: keeping the results' memory formats and aliases would cost more than it saves"
)


@dataclass(frozen=True)
class Result:
    program: ExportedProgram
    report: Report
    target: Target
    disabled: frozenset[str]


def optimize(
    program: ExportedProgram, target: Target | str = "generic", *, disable: Collection[str] = ()
) -> Result:
    """A faster program with the same results, in the dialect that it came in.

    Args:
        program: It is left as it is, and shares its weights with the result.
        target: A ``Target``, or the name of a preset.
        disable: Names of passes to switch off.
    """
    return Optimizer(target, disable, [program]).run(program)


class Optimizer:
    """Optimizes the methods of one model, each any number of times, under one size budget."""

    def __init__(self, target: Target | str, disable: Collection[str], methods: Iterable[ExportedProgram]):
        self.target = get_target(target)
        self.disabled = frozenset([disable] if isinstance(disable, str) else disable)
        if unknown := (self.disabled - set(PASS_NAMES)) | (self.target.extra_passes - set(EXTRA_PASSES)):
            raise InputError(f"There is no pass {min(unknown)!r}. The passes are: {', '.join(PASS_NAMES)}.")
        self._written: set[str] = set()
        self._budget = Budget()
        for method in methods:
            check_is_program(method)
            check_limits(method.graph_module)
            self._written |= written_state(method)

    def run(self, program: ExportedProgram) -> Result:
        slim, changes = program, list[Note]()
        for _ in range(_MOST_SETTLINGS):
            slim, made, reasons, left_work = self._rewrite_and_settle(slim)
            changes += made
            if not left_work:
                break
        report = make_report(self.target, program.graph_module, slim.graph_module, changes, reasons)
        return Result(slim, report, self.target, self.disabled)

    def _rewrite_and_settle(
        self, program: ExportedProgram
    ) -> tuple[ExportedProgram, list[Note], list[Note], bool]:
        editor, promises = self._functional(program)
        context = Context(editor, self.target)
        settling, cost = Settling(context, promises), context.costs.total()
        self._rewrite(context)
        with context.running("settling"):
            if not self.target.moves_quantized:
                wrap_integer_movement(context)
            settling.run()
        changes, reasons = editor.journal.changes, editor.journal.reasons_for(set(editor.nodes()))
        if context.costs.total() > cost * (1 + 1e-9):
            editor, changes, context.left_work = Editor(program, self._written), [], False
            editor.journal.begin("settling")
            editor.journal.skipped(output_node(editor.module.graph), _NOT_WORTH_IT)
            reasons = editor.journal.reasons_for(set(editor.nodes()))
        elif same_structure(editor.module, program.graph_module):
            changes, context.left_work = [], False
        return editor.finish_program(), changes, reasons, context.left_work

    def _functional(self, program: ExportedProgram) -> tuple[Editor, list[Promise]]:
        editor = Editor(program, self._written)
        with blamed_on("functionalization", editor):
            promises = promises_of(editor)
            functionalization.respell_private_writes(editor)
            if (retraced := functionalization.retraced(editor, program)) is None:
                return editor, promises
            functional = Editor(retraced, self._written)
            functionalization.mend_retraced(editor, functional)
            return functional, promises_across_retracing(promises, editor, functional)

    def _rewrite(self, context: Context) -> None:
        def among(passes: dict[str, Pass], names: Collection[str]) -> list[Pass]:
            return [functools.partial(_run, name, run) for name, run in passes.items() if name in names]

        always = among(PASSES, PASSES.keys() - self.disabled)
        extras = among(EXTRA_PASSES, self.target.extra_passes - self.disabled)
        with self._budget.lent_to(context):
            context.until_stable(*always)
            context.until_stable(*extras, *always, settled=len(always))


def _run(name: str, rewrite: Pass, context: Context) -> None:
    with context.running(name):
        rewrite(context)
