"""What changed, by which pass, and why the rest stayed."""

from dataclasses import dataclass

from torch.fx import GraphModule

from exportslim.graph.journal import Note
from exportslim.targets import Target


@dataclass(frozen=True)
class Report:
    target: str
    changes: list[Note]
    reasons: list[Note]


def make_report(
    target: Target, before: GraphModule, after: GraphModule, changes: list[Note], reasons: list[Note]
) -> Report:
    return Report(target.name, changes, reasons)
