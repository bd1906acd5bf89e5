"""The real error of a quantized program against the float one."""

import contextlib
import gc
import math
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from exportslim.backends.target import Target
from exportslim.errors import ExportslimError, InputError, LoweringWarning, summary_of
from exportslim.lowering import lower
from exportslim.quantization.half_weights import widening_by_blocks
from exportslim.quantization.holdout import Calls
from exportslim.quantization.progress import Progress
from exportslim.resources import release_freed_memory
from exportslim.verification.execution import Execution, Programs, written_by_any
from exportslim.verification.inputs import outgrows_example
from exportslim.verification.on_runtime import Session, obstacle_for_target, obstacle_to_running

# Takes the float program's outputs and the quantized one's, and returns an error.
Metric = Callable[[Any, Any], Any]
_Output = tuple[str, int]  # a method, and a position among its flat outputs


@dataclass(frozen=True)
class Errors:
    """What a trial showed.

    Attributes:
        cautious: The worse of the two errors plus its standard error, which a few fragile calls make large.
        seconds: The time of an average call, if the trial ran on the runtime.
    """

    calibration: float
    held_out: float | None
    cautious: float
    seconds: float | None = None

    @property
    def worst(self) -> float:
        return max(self.calibration, self.held_out or 0)


class Reference:
    """The float program's outputs. They wait in ``folder``, since logits can outweigh the model.

    Attributes:
        norms: Of each float output that is not all zero, over the calibration calls.
    """

    def __init__(self, programs: Programs, calls: Calls, folder: Path, progress: Progress):
        self.programs, self.calls, self._folder = programs, calls, folder
        execution, squares = Execution(programs), defaultdict[_Output, float](float)
        for index, call in progress.track("Running the float program", calls.all):
            try:
                outputs = execution.run(call.method, call.values, widening_by_blocks).outputs
            except (RuntimeError, IndexError, AssertionError) as error:
                raise InputError(f"The program fails on call {index}: {summary_of(error)}.") from error
            for position, output in _floats(outputs):
                if output.isnan().any():
                    raise InputError(f"The program returns NaN on call {index}. Leave that call out.")
                if index not in calls.held_out:
                    squares[call.method, position] += _squared_norm(output)
            torch.save([x.clone() if isinstance(x, Tensor) else x for x in outputs], folder / str(index))
        self.has_floats = bool(squares)
        self.norms = {output: math.sqrt(total) for output, total in squares.items() if total}

    def outputs(self, index: int) -> list[Any]:
        return torch.load(self._folder / str(index), weights_only=True)


class Measurement:
    """Measures on the real runtime where that can run the target's file, and else in PyTorch.

    Attributes:
        obstacle: Why the runtime was not used, or None if it was.
    """

    def __init__(
        self,
        reference: Reference,
        metric: Metric | None,
        target: Target,
        disable: Collection[str],
        progress: Progress,
    ):
        self._reference, self._metric, self._progress = reference, metric, progress
        self._target, self._disable = target, disable
        self.obstacle = _foreseen_obstacle(reference, target)
        if metric:
            outputs = reference.outputs(0)  # a faulty one fails before the long work
            self._by_metric(reference.calls.all[0].method, outputs, outputs)

    def __call__(self, programs: Programs, doing: str) -> Errors:
        self._progress.say(f"{doing}: lowering")
        session = None if self.obstacle else self._session_of(programs)
        _release_memory()
        with session or contextlib.nullcontext():
            return self._errors(session or Execution(programs), doing)

    def _errors(self, runner: Session | Execution, doing: str) -> Errors:
        calls = self._reference.calls
        totals = {is_held_out: _Total() for is_held_out in (False, True)}
        times = defaultdict[str, list[float]](list)
        for index, call in self._progress.track(f"{doing}: measuring", calls.all):
            want, total = self._reference.outputs(index), totals[index in calls.held_out]
            try:
                got = runner.run(call.method, call.values).outputs
            except RuntimeError as error:
                message = f"The quantized program fails on call {index}: {summary_of(error)}."
                raise ExportslimError(message) from error
            if isinstance(runner, Session):
                times[call.method].append(runner.last_seconds)
            if self._metric:
                total.scores.append(self._by_metric(call.method, want, got))
            else:
                total.add(call.method, want, got)
        cautious = max(total.error(standard_errors=1) for total in totals.values())
        seconds = self._average_time(runner, times) if isinstance(runner, Session) else None
        held_out = totals[True].error() if calls.held_out else None
        return Errors(totals[False].error(), held_out, cautious, seconds)

    def _average_time(self, session: Session, times: Mapping[str, list[float]]) -> float | None:
        """Weigh each method's median by its calls. Its first call loads it, and so does not count."""
        calls, total = self._reference.calls.all, 0.0
        for method, (_, *warm) in times.items():
            count = len(warm) + 1
            if not warm:
                if written_by_any(self._reference.programs):
                    return None  # The state may have no room for another call.
                session.run(method, next(call for call in calls if call.method == method).values)
            total += count * statistics.median(warm or [session.last_seconds])
        return total / len(calls)

    def _session_of(self, programs: Programs) -> Session | None:
        _release_memory()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", LoweringWarning)  # the user's own lowering will give them
            try:
                lowered = lower(programs, self._target, disable=self._disable)
            except InputError as refusal:
                self.obstacle = f"It cannot be lowered as it is. {refusal}"
                return None
        self.obstacle = obstacle_to_running(lowered)
        return None if self.obstacle else Session(lowered)

    def _by_metric(self, method: str, want: list[Any], got: list[Any]) -> float:
        assert self._metric
        score = self._metric(*map(self._reference.programs[method].call_spec.out_spec.unflatten, (want, got)))
        try:
            return math.inf if math.isnan(score) else float(score)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"The metric returned {score!r:.60}. Return one number for a call.") from error


class _Total:
    """The error over some calls: the mean of the user's metric, or the worst output's relative distance."""

    def __init__(self) -> None:
        self.scores: list[float] = []
        self._squares: dict[_Output, list[tuple[float, float]]] = defaultdict(list)

    def add(self, method: str, want: Sequence[Any], got: Sequence[Any]) -> None:
        for position, output in _floats(want):
            squares = _squared_distance(output, got[position]), _squared_norm(output)
            self._squares[method, position].append(squares)

    def error(self, standard_errors: float = 0) -> float:
        if self.scores:
            return sum(self.scores) / len(self.scores)
        return max((relative_error(each, standard_errors) for each in self._squares.values()), default=0)


def relative_error(squares: Sequence[tuple[float, float]], standard_errors: float = 0) -> float:
    """Return the error from each call's squared distance and norm, plus a margin for their spread."""
    distance, norm = map(sum, zip(*squares, strict=True))
    if not distance or not norm or math.isinf(distance):
        return math.inf if distance else 0
    ratio, count = distance / norm, len(squares)
    spread = math.hypot(*(d - ratio * n for d, n in squares)) * math.sqrt(count / max(count - 1, 1))
    return math.sqrt(ratio + standard_errors * spread / norm)


def _foreseen_obstacle(reference: Reference, target: Target) -> str | None:
    if obstacle := obstacle_for_target(target):
        return obstacle
    for index, call in enumerate(reference.calls.all):
        if outgrows_example(reference.programs[call.method], call):
            return (
                f"A .pte could not take call {index}, which outgrows the example. Export with Dim(max=...)."
            )
    return None


def _release_memory() -> None:
    """Free dead graphs, which are cycles that hold weights, and the holes that glibc keeps among tensors."""
    gc.collect()
    release_freed_memory()


def _floats(outputs: Sequence[Any]) -> list[tuple[int, Tensor]]:
    return [(i, x) for i, x in enumerate(outputs) if isinstance(x, Tensor) and x.is_floating_point()]


def _squared_norm(output: Tensor) -> float:
    """Leave out masked scores, which are infinite or near the lowest float and would hide any error."""
    is_masked = output.abs() > torch.finfo(output.dtype).max / 4
    return float(torch.linalg.vector_norm(output.masked_fill(is_masked, 0), dtype=torch.float64)) ** 2


def _squared_distance(want: Tensor, got: Tensor) -> float:
    if want.shape != got.shape:
        return math.inf
    distance = float(torch.linalg.vector_norm((want - got).masked_fill_(want == got, 0), dtype=torch.float64))
    return math.inf if math.isnan(distance) else distance * distance
