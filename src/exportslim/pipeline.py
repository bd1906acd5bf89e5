"""The order of passes, and nothing else."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from torch.export import ExportedProgram

from exportslim.graph.editor import Editor
from exportslim.report import Report, make_report
from exportslim.targets import Target, get_target

PASS_NAMES: tuple[str, ...] = ()


@dataclass(frozen=True)
class Result:
    program: ExportedProgram
    report: Report
    target: Target
    disabled: frozenset[str]


class Optimizer:
    """Optimizes the methods of one model, each any number of times, under one size budget."""

    def __init__(self, target: Target | str, disable: Collection[str], methods: Iterable[ExportedProgram]):
        self.target, self.disabled = get_target(target), frozenset(disable)

    def run(self, program: ExportedProgram) -> Result:
        slim = Editor(program).finish_program()
        report = make_report(self.target, program.graph_module, slim.graph_module, [], [])
        return Result(slim, report, self.target, self.disabled)


def optimize(
    program: ExportedProgram, target: Target | str = "generic", *, disable: Collection[str] = ()
) -> Result:
    return Optimizer(target, disable, [program]).run(program)
