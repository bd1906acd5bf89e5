"""One lowering in progress, and what a stage of it is."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch.export import ExportedProgram

from exportslim.backends.target import Target
from exportslim.driver.manager import PassManager
from exportslim.graph.dialect import Dialect
from exportslim.graph.editor import Editor
from exportslim.lowering.delegate.partitioners import Monitors
from exportslim.lowering.executorch.config import BackendConfig
from exportslim.lowering.flow.outlining import Piece
from exportslim.lowering.request import Request
from exportslim.report import Report
from exportslim.spooling import Spool


@dataclass
class Job:
    """What the stages read and write.

    Attributes:
        programs: The methods by name. From ``outline`` to ``stitch``, each body of control flow is one too.
        config: The configuration for the emitter, which stages add their hooks to.
        outlines: For each method, the bodies that were cut out of it.
        recorded: Each method as an ETRecord shows it.
        edge_programs: Each method as it went to the emitter.
        state_users: For each buffer in the arena of state, the methods that use it.
        emitted: ExecuTorch's ``ExecutorchProgramManager``.
        facts: The fields of the report's ``LoweringFacts`` that are known so far.
    """

    request: Request
    manager: PassManager
    programs: dict[str, ExportedProgram]
    config: BackendConfig
    monitors: Monitors = field(default_factory=Monitors)
    outlines: dict[str, Piece] = field(default_factory=dict)
    recorded: dict[str, ExportedProgram] = field(default_factory=dict)
    edge_programs: dict[str, ExportedProgram] = field(default_factory=dict)
    state_users: dict[str, list[str]] = field(default_factory=dict)
    emitted: Any = None
    is_patched: bool = False
    pte: Spool = field(default_factory=lambda: Spool.of(b""))
    data_files: dict[str, Spool] = field(default_factory=dict)
    reports: dict[str, list[Report]] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)

    def method_of(self, piece: str) -> str:
        """Return the method that a program is, or was cut out of."""
        owners = (
            name for name, top in self.outlines.items() if any(x.name == piece for x in top.with_bodies())
        )
        return piece if piece in self.request.methods else next(owners)

    def target_of(self, piece: str) -> Target:
        return self.request.targets[self.method_of(piece)]

    def partitioners_of(self, piece: str) -> list[Any]:
        return self.request.partitioners[self.method_of(piece)]

    def editor(self, piece: str) -> Editor:
        return self.manager.editor(self.programs[piece])

    def add_report(self, piece: str, report: Report, dialect: Dialect | None) -> None:
        """Keep a report's notes. Its counts are kept under ``dialect``, if there is one."""
        rounds = [replace(one, dialect=dialect.value) for one in report.rounds] if dialect else []
        self.reports.setdefault(piece, []).append(replace(report, rounds=rounds))


Invariant = Callable[[Job], bool]


@dataclass(frozen=True)
class Stage:
    """One named step of lowering.

    Attributes:
        ensures: What is true of the job afterwards. Tests check it.
        is_optional: Whether the file is right without the stage, so that ``disable`` may name it.
        belongs_to: A pass whose work the stage continues. Disabling that pass disables the stage too.
    """

    name: str
    run: Callable[[Job], None]
    ensures: Sequence[Invariant] = ()
    is_optional: bool = False
    belongs_to: str | None = None


def stage(
    ensures: Iterable[Invariant] = (), is_optional: bool = False, belongs_to: str | None = None
) -> Callable[[Callable[[Job], None]], Stage]:
    """Make a function a stage of its own name."""
    return lambda run: Stage(run.__name__, run, tuple(ensures), is_optional, belongs_to)


def on_each_program(rewrite: Callable[[Job, str], ExportedProgram]) -> Callable[[Job], None]:
    """Make a function that returns one program rewritten, given its name, into one that rewrites them all."""

    def run(job: Job) -> None:
        for piece in job.programs:
            job.programs[piece] = rewrite(job, piece)

    run.__name__ = rewrite.__name__
    return run
