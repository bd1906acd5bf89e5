"""Running whatever is to stand in for the original, and comparing it with the reference."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from torch.export import ExportedProgram

from exportslim.analysis.aliases import written_state
from exportslim.errors import InputError
from exportslim.lowering import Lowered
from exportslim.pipeline import Result
from exportslim.verification.comparison import Mismatch, compare
from exportslim.verification.execution import Execution
from exportslim.verification.instance import Instance, guard_of
from exportslim.verification.observation import CallFailed, observe, observe_file
from exportslim.verification.on_runtime import Session, obstacle_to_running, shared_state_of
from exportslim.verification.reference import Reference

Candidate: TypeAlias = ExportedProgram | Result | Lowered
# The name of a method, with the reference for some successive calls of it.
Turn: TypeAlias = tuple[str, Reference]


@dataclass(frozen=True)
class Findings:
    """What the check of one turn covered, when it found no difference.

    Attributes:
        subject: What was run, in words.
        gaps: The names of the values that were not compared, by reason.
        caveat: A sentence on what this machine could not show.
    """

    subject: str
    largest_error: float
    gaps: Mapping[str, set[str]] = field(default_factory=dict)
    caveat: str | None = None


def program_of(candidate: ExportedProgram | Result) -> ExportedProgram:
    return candidate.program if isinstance(candidate, Result) else candidate


def check_turns(turns: Sequence[Turn], candidate: Candidate) -> list[Findings]:
    """Run the turns in order from the initial state, and raise ``Mismatch`` at the first difference."""
    if isinstance(candidate, Lowered):
        return _check_file(turns, candidate)
    ((_, reference),), program = turns, program_of(candidate)
    with _as_mismatch(reference):
        seen = observe(Instance(program, guard_of(program)), reference.calls)
    return [Findings("the new program", compare(reference, seen))]


def _check_file(turns: Sequence[Turn], lowered: Lowered) -> list[Findings]:
    if obstacle := obstacle_to_running(lowered):
        return _check_in_pytorch(turns, lowered, obstacle)
    caveat = lowered.target.unchecked_on_host() if lowered.target.unchecked_on_host else None
    try:
        return [replace(each, caveat=caveat) for each in _check_on_runtime(turns, lowered)]
    except Mismatch as mismatch:
        if not (caveat and mismatch.meets_non_finite_values):
            raise
        return _check_in_pytorch(turns, lowered, f"{caveat} On this machine: {mismatch}")


def _check_on_runtime(turns: Sequence[Turn], lowered: Lowered) -> list[Findings]:
    subject = "the .pte on the runtime"
    with Session(lowered) as session:
        found = [_check_turn(turn, session, subject) for turn in turns]
    # Shared state outlives the loading of a method on purpose, so only a method's own must start again.
    if len(turns) == 1 and written_state(turns[0][1].program) and not shared_state_of(lowered):
        with Session(lowered, shares_arenas=True) as session:
            _check_turn(turns[0], session, subject)
            session.reload_methods()
            try:
                _check_turn(turns[0], session, subject)
            except Mismatch as mismatch:
                mismatch.args = (f"{mismatch} That happens only on memory that was in use before.",)
                raise
    return found


def _check_in_pytorch(turns: Sequence[Turn], lowered: Lowered, obstacle: str) -> list[Findings]:
    """Check the graphs that were emitted, which shows every fault but those of kernels and backends."""
    execution = Execution({name: lowered.edge_programs[name] for name, _ in turns}, is_isolated=True)
    caveat = f"{obstacle} So the file's kernels and what its backends compiled are unchecked."
    try:
        found = [_check_turn(turn, execution, "the graph of the .pte, run in PyTorch,") for turn in turns]
    except Mismatch as mismatch:
        if isinstance(cause := mismatch.__cause__, NotImplementedError):
            raise InputError(
                f"{obstacle} Its graph has an operator that PyTorch cannot run either. "
                "Verify the result of optimize for that target instead."
            ) from cause
        raise
    return [replace(each, caveat=caveat) for each in found]


def _check_turn(turn: Turn, runner: Session | Execution, subject: str) -> Findings:
    method, reference = turn
    with _as_mismatch(reference):
        seen = observe_file(runner, method, reference.calls, reference.observations)
    hidden = {name for each in reference.observations for name in each.written if name.startswith("state")}
    random = reference.random_values - hidden
    gaps = {
        "The runtime shows only through later outputs": hidden,
        "The runtime draws its own random numbers for": random,
    }
    return Findings(subject, compare(reference, seen, hidden | random), gaps)


@contextlib.contextmanager
def _as_mismatch(reference: Reference) -> Iterator[None]:
    try:
        yield
    except CallFailed as failure:
        fault = f"only the new program fails: {failure}"
        raise Mismatch(reference, failure.index, fault) from failure.__cause__
