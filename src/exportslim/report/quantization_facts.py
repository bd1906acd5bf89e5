"""What ``quantize`` chose and measured, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LayerFacts:
    """One weight. ``error`` is estimated: for its precision, or if that is float, for the next best."""

    name: str
    operator: str
    precision: str
    reason: str
    error: float
    bytes: int


@dataclass(frozen=True)
class Trial:
    """A choice of precisions that was measured. ``time`` is estimated, as a share of the float program's.

    ``error`` is the worse of the calibration calls' and the held-out calls', or None if it was not finite.
    """

    time: float
    bytes: int
    error: float | None
    estimated_error: float
    is_chosen: bool


@dataclass(frozen=True)
class QuantizationFacts:
    """The result as a whole.

    Attributes:
        max_error: None for no limit.
        error: The worse of the next two, or None if nothing was measured.
        speedup: Estimated, over the optimized float program.
        bytes: Of the layers' weights, as a file packs them.
        seconds: The measured time of an average call of the result, if it ran on the runtime.
        measured_on: The processor of that run.
        estimated_seconds: The same by the target's costs, on one thread and at the example's sizes.
        estimated_for: The processor that those costs describe, if the target names one.
    """

    scheme: str
    max_error: float | None
    error: float | None
    calibration_error: float | None
    held_out_error: float | None
    calibration_calls: int
    held_out_calls: int
    is_measured_on_runtime: bool
    speedup: float
    float_bytes: int
    bytes: int
    layers: list[LayerFacts]
    trials: list[Trial]
    remarks: list[str]
    seconds: float | None = None
    measured_on: str | None = None
    estimated_seconds: float | None = None
    estimated_for: str | None = None
