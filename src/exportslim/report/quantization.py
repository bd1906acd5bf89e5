"""What a report says of quantization: its tables, and the plot of the choices that were tried."""

import math
from collections import Counter
from dataclasses import dataclass

from exportslim.report import units
from exportslim.report.quantization_facts import QuantizationFacts
from exportslim.report.table import Table


@dataclass(frozen=True)
class Dot:
    """``x`` and ``y`` are shares of the plot's width and height."""

    x: float
    y: float
    label: str
    is_chosen: bool


@dataclass(frozen=True)
class Plot:
    """Error against estimated time. ``limit`` is the height of ``max_error``, as a share."""

    dots: list[Dot]
    longest_time: float
    largest_error: float
    limit: float | None


def tables(facts: QuantizationFacts | None) -> list[Table]:
    return [summary(facts), layers(facts)] if facts else []


def summary(facts: QuantizationFacts) -> Table:
    counts = Counter(layer.precision for layer in facts.layers).most_common()
    rows = [["Layers", ", ".join(f"{count} {precision}" for precision, count in counts) or "none"]]
    if facts.held_out_error is not None:
        calls = units.counted(facts.held_out_calls, "call")
        rows.append([f"Error in {calls} held out", f"{facts.held_out_error:.3g}"])
    calls = units.counted(facts.calibration_calls, "call")
    if facts.calibration_error is not None:
        rows.append([f"Error in {calls} of calibration", f"{facts.calibration_error:.3g}"])
    rows += [["Note", remark] for remark in facts.remarks]
    where = "on the runtime" if facts.is_measured_on_runtime else "in PyTorch"
    note = f"An error compares whole outputs of the quantized program {where} with the float program's."
    note = "" if facts.error is None else note
    return Table(f"Quantized with the scheme {facts.scheme}", ["Measure", "Result"], rows, note=note)


def layers(facts: QuantizationFacts) -> Table:
    # Without calibration nothing is estimated, and an error of 0 would read as exact.
    is_estimated = any(layer.error for layer in facts.layers)
    rows = [
        [
            layer.name,
            layer.operator,
            layer.precision,
            f"{layer.error:.2g}" if is_estimated else "unknown",
            units.size(layer.bytes),
            layer.reason,
        ]
        for layer in sorted(facts.layers, key=lambda layer: (-layer.error, -layer.bytes))
    ]
    order = "the error that quantizing them is estimated to make" if is_estimated else "size"
    headings = ["Module", "Operator", "Precision", "Error", "Size", "Why"]
    return Table(f"Layers, by {order}", headings, rows, headings[3:5])


def plot(facts: QuantizationFacts) -> Plot:
    """Return a dot for each choice that was measured, and one for the float program."""
    is_float = not any(trial.is_chosen for trial in facts.trials)
    points = [(1.0, 0.0, is_float)]
    points += [
        (trial.time, trial.error, trial.is_chosen) for trial in facts.trials if trial.error is not None
    ]
    longest = max(time for time, _, _ in points)
    largest = _round_axis(max(facts.max_error or 0, *(error for _, error, _ in points)) or 1)
    dots = [
        Dot(time / longest, error / largest, f"error {error:.3g} at {time:.0%} of the float time", is_chosen)
        for time, error, is_chosen in points
    ]
    return Plot(dots, longest, largest, None if facts.max_error is None else facts.max_error / largest)


def _round_axis(largest: float) -> float:
    """Return the end of an axis whose quarters are round numbers."""
    power = 10 ** math.floor(math.log10(largest / 4))
    return next(4 * step * power for step in (1, 2, 2.5, 5, 10) if 4 * step * power >= largest * (1 - 1e-9))
