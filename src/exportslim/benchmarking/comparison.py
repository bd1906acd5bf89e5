"""Several lowerings of one program, built and then timed on the runtime."""

import functools
import gc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram

from exportslim.benchmarking.timing import Spread, interleave, speedup, timed
from exportslim.errors import ExportslimError, InputError, summary_of
from exportslim.lowering import Lowered, lower
from exportslim.lowering.executorch.profiling import Profile, planned_bytes_of, profile
from exportslim.lowering.stock import lower_stock
from exportslim.runtime import LoadedMethod, set_threads
from exportslim.verification import verify
from exportslim.verification.calls import example_call
from exportslim.verification.on_runtime import obstacle_to_running, runtime_inputs

STOCK, OURS = "stock", "exportslim"


class EntryFailed(ExportslimError):
    """A baseline could not be lowered or run, which is a result and not the end of the comparison."""


@dataclass
class Entry:
    """One way to run the program. One on another runtime has no ``pte``."""

    run: Callable[[], object]
    lowering_seconds: float = 0
    pte: bytes = field(default=b"", repr=False)
    samples: list[float] = field(default_factory=list)

    @property
    def latency(self) -> Spread:
        return Spread.of(self.samples)

    @property
    def planned_bytes(self) -> int:
        return planned_bytes_of(self.pte)


class Comparison:
    """Runs on the program's example inputs. Opening one ends any other, as it resets the thread pool."""

    def __init__(self, program: ExportedProgram, threads: int):
        set_threads(threads)
        warm_up()
        self.program = program
        self.inputs: list[Any] = runtime_inputs(example_call(program).values)
        self.entries: dict[str, Entry] = {}
        self.failures: dict[str, str] = {}

    def add_ours(self, **options: Any) -> Lowered:
        """Lower the program with these options of ``lower``, add it as ``OURS``, and return it."""
        gc.collect()
        lowered, seconds = timed(lambda: lower(self.program, **options))
        if obstacle := obstacle_to_running(lowered):
            raise InputError(f"{obstacle} Time the .pte where it runs, or use inspect for estimates.")
        try:
            self.entries[OURS] = _built_and_run(lambda: self.loaded(lowered.buffer, seconds))
        except EntryFailed as failure:
            verify(self.program, lowered)  # names the pass, or finds the inputs at fault
            raise InputError(f"The runtime cannot run the lowered program: {failure}") from failure
        return lowered

    def add_baseline(self, name: str, make_pte: Callable[[ExportedProgram], bytes]) -> None:
        self.add(name, lambda: self.loaded(*timed(lambda: make_pte(self.program))))

    def add(self, name: str, build: Callable[[], Entry]) -> None:
        """Add the entry that ``build`` returns, or record in ``failures`` why it cannot be built or run."""
        gc.collect()
        try:
            self.entries[name] = _built_and_run(build)
        except EntryFailed as failure:
            self.failures[name] = str(failure)

    def measure(self, rounds: int) -> None:
        runners: Mapping[str, Callable[[], object]] = {name: e.run for name, e in self.entries.items()}
        for name, samples in interleave(runners, rounds).items():
            self.entries[name].samples = samples

    def speedup(self, name: str, over: str = STOCK) -> Spread | None:
        """Return how many times faster one entry is than another, or None if either failed."""
        if name not in self.entries or over not in self.entries:
            return None
        return speedup(self.entries[over].samples, self.entries[name].samples)

    def profile(self, name: str) -> Profile:
        return profile(self.entries[name].pte, self.inputs)

    def loaded(self, pte: bytes, lowering_seconds: float = 0) -> Entry:
        return Entry(functools.partial(LoadedMethod(pte), *self.inputs), lowering_seconds, pte)


def _built_and_run(build: Callable[[], Entry]) -> Entry:
    try:
        entry = build()
        entry.run()
    except Exception as error:
        raise EntryFailed(summary_of(error)) from error
    return entry


@functools.cache
def warm_up() -> None:
    """Lower a tiny program both ways, since the first lowering in a process spends seconds on imports."""
    program = torch.export.export(torch.nn.ReLU(), (torch.ones(2),))
    lower_stock(program)
    lower(program)
