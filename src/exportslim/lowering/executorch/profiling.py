"""What a finished ``.pte`` costs: the memory that it plans, and its time by operator, from ETDump."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exportslim.errors import InputError
from exportslim.runtime import LoadedMethod

_KERNEL = "native_call_"
_DELEGATE_OVERHEAD = "(entering and leaving)"
_WARM_UPS = 2
_NANOSECOND = 1e-9


@dataclass(frozen=True)
class OperatorTime:
    """All calls of one operator in one run of a method."""

    name: str
    delegated: bool
    calls: int
    seconds: float


@dataclass(frozen=True)
class Profile:
    """The slowest operators come first."""

    operators: list[OperatorTime]

    @property
    def seconds(self) -> float:
        return sum(operator.seconds for operator in self.operators)

    @property
    def share_outside_delegates(self) -> float:
        outside = sum(operator.seconds for operator in self.operators if not operator.delegated)
        return outside / self.seconds if outside else 0


def planned_bytes_of(pte: bytes) -> int:
    """Return the planned memory of a file that came without facts. The runtime's bindings do not tell it."""
    from exportslim.lowering.executorch.patches.arenas import planned_bytes
    from exportslim.lowering.executorch.private import parsed

    return planned_bytes(parsed(pte))


def profile(pte: bytes, inputs: Sequence[Any], runs: int = 5) -> Profile:
    """Each operator's least time in several runs of ``forward``, which other processes disturb least."""
    method = LoadedMethod(pte, enable_etdump=True)
    for _ in range(_WARM_UPS + runs):
        method(*inputs)
    timed = [_durations(run.events or []) for run in _read_etdump(method).run_data[-runs:]]
    operators = [
        OperatorTime(*key, len(calls), min(sum(run[key]) for run in timed) * _NANOSECOND)
        for key, calls in list(timed[0].items())
    ]
    return Profile(sorted(operators, key=lambda operator: -operator.seconds))


def _read_etdump(method: LoadedMethod) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.etdump")
        method.program.write_etdump_result_to_file(str(path), str(Path(folder, "debug")))
        if not path.exists():
            raise InputError(
                "This ExecuTorch runtime was built without its event tracer, so it cannot profile. "
                "Install ExecuTorch 1.6, whose wheel has it."
            )
        from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc

        return deserialize_from_etdump_flatcc(path.read_bytes())


def _durations(events: Sequence[Any]) -> dict[tuple[str, bool], list[int]]:
    """Events come as they end, so those inside a delegate come before its own."""
    durations = defaultdict(list)
    inside = 0
    for event in (event.profile_event for event in events if event.profile_event):
        took = event.end_time - event.start_time
        if event.delegate_debug_id_str:
            durations[re.sub(r" #\d+$", "", event.delegate_debug_id_str), True].append(took)
            inside += took
        elif event.name == "DELEGATE_CALL":
            durations[_DELEGATE_OVERHEAD if inside else "(whole call)", True].append(max(took - inside, 0))
            inside = 0
        elif event.name and event.name.startswith(_KERNEL):
            durations[event.name.removeprefix(_KERNEL), False].append(took)
    return durations
