"""The pass manager: functionalize, run the passes to a fixpoint, and repair strides and aliases."""

import functools
import logging
import os
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from torch.export import ExportedProgram

from exportslim.analysis.aliases import written_state
from exportslim.analysis.limits import check_limits
from exportslim.backends.target import Pass, Target
from exportslim.driver import functionalization
from exportslim.driver.budget import Budget
from exportslim.driver.context import Context, blamed_on
from exportslim.driver.dumps import Dumps, listing_of
from exportslim.driver.repair import Repair
from exportslim.driver.repair.results import Promise, promises_of, promises_once_functional
from exportslim.driver.scatters import scatter_writes
from exportslim.graph.copying import same_structure
from exportslim.graph.editor import Editor
from exportslim.graph.journal import Note
from exportslim.graph.nodes import output_node
from exportslim.graph.signature import check_is_program, tagged_external
from exportslim.report import Report, make_report

_log = logging.getLogger(__name__)

_REPAIR = "repair"
_MOST_REPAIRS = 4
_NOT_WORTH_IT = (
    "nothing was changed: keeping the results' memory formats and aliases would cost more than it saves"
)


@dataclass(frozen=True)
class Schedule:
    """The passes that run for one target, by name."""

    target: Target
    disabled: frozenset[str]
    common: Mapping[str, Pass]
    extra: Mapping[str, Pass]  # they take operators apart, so the common ones go first
    final: Mapping[str, Pass]


@dataclass(frozen=True)
class Result:
    program: ExportedProgram
    report: Report
    target: Target
    disabled: frozenset[str]


class PassManager:
    """Optimizes the methods of one model, each any number of times, under one size budget.

    Args:
        external: Names of weights that go to a data file, besides those that are tagged so. They stay whole.
        max_constant_growth, dump_dir: As for ``optimize``.
    """

    def __init__(
        self,
        methods: Iterable[ExportedProgram],
        external: Collection[str] = (),
        *,
        max_constant_growth: int | None = None,
        dump_dir: str | os.PathLike[str] | None = None,
    ):
        methods = list(methods)
        for method in methods:
            check_is_program(method)
            check_limits(method.graph_module)
        self._also_external = set(external)
        self.survey(methods)
        self.budget = Budget(max_constant_growth)
        self.dumps = None if dump_dir is None else Dumps(dump_dir)

    def survey(self, methods: Collection[ExportedProgram]) -> None:
        """Note which state any of the methods writes, and which weights go to a data file."""
        self.written: set[str] = set().union(*map(written_state, methods))
        self.external = self._also_external.union(*map(tagged_external, methods))

    def editor(self, program: ExportedProgram) -> Editor:
        """Return an editor of one method, which knows what is written or external in any."""
        return Editor(program, self.written, self.external)

    def run(self, program: ExportedProgram, schedule: Schedule) -> Result:
        slim, changes = program, list[Note]()
        for attempt in range(1, _MOST_REPAIRS + 1):
            slim, made, reasons, left_work = self._rewrite_and_repair(
                slim, schedule, attempt == _MOST_REPAIRS
            )
            changes += made
            if not left_work:
                break
        _log.info(
            "%d changes for %s, and %d nodes left alone with a reason",
            len(changes),
            schedule.target.name,
            len(reasons),
        )
        report = make_report(schedule.target, program.graph_module, slim.graph_module, changes, reasons)
        return Result(slim, report, schedule.target, schedule.disabled)

    def _rewrite_and_repair(
        self, program: ExportedProgram, schedule: Schedule, is_last: bool
    ) -> tuple[ExportedProgram, list[Note], list[Note], bool]:
        editor, promises = self._functional(program)
        self._dump("functionalization", editor)
        with blamed_on("analysis", editor):
            context = Context(editor, schedule.target)
            repair, cost = Repair(context, promises), context.costs.total()
        self._rewrite(context, schedule)
        self._run(_REPAIR, lambda _: repair.run(), context)
        changes, reasons = editor.journal.changes, editor.journal.reasons_for(set(editor.nodes()))
        if not context.is_required and context.costs.total() > cost * (1 + 1e-9):
            editor, changes, context.left_work = self.editor(program), [], False
            editor.journal.begin(_REPAIR)
            editor.journal.skipped(output_node(editor.module.graph), _NOT_WORTH_IT)
            reasons = editor.journal.reasons_for(set(editor.nodes()))
        elif same_structure(editor.module, program.graph_module):
            changes, context.left_work = [], False
        elif context.left_work and is_last:
            context.gave_up(f"repairing strides still left work for the passes after {_MOST_REPAIRS} rounds")
            reasons = editor.journal.reasons_for(set(editor.nodes()))
        return editor.finish_program(), changes, reasons, context.left_work

    def _functional(self, program: ExportedProgram) -> tuple[Editor, list[Promise]]:
        editor = self.editor(program)
        self._dump("input", editor)
        with blamed_on("functionalization", editor):
            promises, outputs = promises_of(editor), editor.output_specs
            functionalization.make_private_writes_functional(editor)
            if not functionalization.has_removable_writes(editor):
                return editor, promises
            if not scatter_writes(editor):
                if (retraced := functionalization.retraced(editor, program)) is None:
                    return editor, promises
                before, editor = editor, self.editor(retraced)
                functionalization.mend_retraced(before, editor)
            return editor, promises_once_functional(promises, outputs, editor.output_specs)

    def _rewrite(self, context: Context, schedule: Schedule) -> None:
        common, extra, final = (
            [functools.partial(self._run, *named) for named in passes.items()]
            for passes in (schedule.common, schedule.extra, schedule.final)
        )
        with self.budget.lent_to(context):
            context.until_stable(*common)
            context.until_stable(*extra, *common, stable=len(common))
        for rewrite in final:
            rewrite(context)

    def _run(self, name: str, rewrite: Pass, context: Context) -> None:
        start = time.perf_counter()
        with context.running(name):
            rewrite(context)
        _log.debug("%s took %.1f ms", name, 1e3 * (time.perf_counter() - start))
        self._dump(name, context.editor)

    def _dump(self, step: str, editor: Editor) -> None:
        if self.dumps:
            self.dumps.write_if_changed(step, listing_of(editor.module))
