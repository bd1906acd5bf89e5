"""The opening of a report: what the user gets in time, size and memory, and what no delegate took."""

from collections import Counter
from collections.abc import Iterator

from exportslim.report import units
from exportslim.report.lowering_facts import LoweringFacts, StockFacts
from exportslim.report.quantization_facts import QuantizationFacts
from exportslim.report.record import Record, Timing, totals_of
from exportslim.report.table import Table

# A row has a measure, its figure, and a sentence that says what the figure means.
_Row = tuple[str, str, str]
_OPERATORS_NAMED = 3


def outcome(report: Record) -> Table:
    rows = [*_time(report), *_weights(report), *(_file(report.lowering) if report.lowering else ())]
    return Table(f"Optimized for {report.target}", ["Measure", "Result", "Meaning"], rows, ["Result"])


def outside_the_delegate(facts: LoweringFacts) -> _Row:
    counts = Counter(call.operator for call in facts.undelegated).most_common()
    named = ", ".join(name for name, _ in counts[:_OPERATORS_NAMED])
    more = " and others" if counts[_OPERATORS_NAMED:] else ""
    calls = units.counted(facts.partitions, "call")
    if not facts.partitions:
        meaning = "There is no delegate, so ExecuTorch's own kernels run everything."
    elif counts:
        meaning = f"ExecuTorch's slower kernels run {named}{more}. The delegate does the rest in {calls}."
    else:
        meaning = f"The delegate does all of the work, in {calls}."
    return "Outside the delegate", units.counted(len(facts.undelegated), "operator"), meaning


def _time(report: Record) -> Iterator[_Row]:
    if report.timing:
        yield _measured(report.timing)
    elif report.lowering and report.lowering.npu_cycles is not None:
        yield "NPU cycles", units.count(report.lowering.npu_cycles), "The NPU's compiler estimates this."
    elif report.quantization:
        yield from _quantized_time(report.quantization)
    elif report.lowering:
        yield "Time", "not measured", "exportslim bench times the file against stock lowering."
    # In the first round the model's operators are still whole.
    before, after = totals_of([one for one in report.rounds if one.dialect == report.rounds[0].dialect])
    yield "Arithmetic", units.arithmetic(after.arithmetic), _since(before.arithmetic, after.arithmetic)
    if not report.lowering:
        yield "Data only copied", units.size(after.bytes_moved), _since(before.bytes_moved, after.bytes_moved)


def _quantized_time(facts: QuantizationFacts) -> Iterator[_Row]:
    if facts.seconds is not None:
        meaning = f"An average call of the quantized program took this on {facts.measured_on}."
        yield "Measured time", units.duration(facts.seconds), meaning
    if facts.estimated_seconds is not None:
        meaning = f"This is for {facts.estimated_for}, with 1 thread and at the example's sizes."
        yield "Estimated time", units.duration(facts.estimated_seconds), meaning
    where = "that processor" if facts.estimated_seconds is not None else "the target's processor"
    meaning = f"This is against the float program, for {where}. exportslim bench measures it."
    yield "Estimated speed", f"{facts.speedup:.2f}x", meaning


def _measured(timing: Timing) -> _Row:
    meaning = f"One call takes this on this machine, with {units.counted(timing.threads, 'thread')}."
    if timing.speedup is not None:
        meaning += f" That is {timing.speedup:.2f} times the speed of stock lowering."
    return "Time", units.duration(timing.seconds), meaning


def _since(before: int, after: int) -> str:
    if after == before or not before:
        return f"The program as given had {'the same' if before == after else 'none'}."
    how, share = "less" if after < before else "more", abs(after / before - 1)
    amount = "under 0.1%" if share < 0.001 else f"{share:.1%}"
    return f"That is {amount} {how} than in the program as given."


def _weights(report: Record) -> Iterator[_Row]:
    if facts := report.quantization:
        yield "Weights", units.size(facts.bytes), f"Before, they took {units.size(facts.float_bytes)}."
        allowed = "Any was" if facts.max_error is None else f"Up to {facts.max_error:g} was"
        meaning = f"The quantized program's outputs are this far from the float program's. {allowed} allowed."
        if facts.error is None:
            yield "Quantization error", "not measured", "Nothing says how far the outputs have moved."
        else:
            yield "Quantization error", f"{facts.error:.3g}", meaning


def _by_stock(figure: int | None) -> str:
    return "" if figure is None else f" Stock lowering takes {units.size(figure)}."


def _file(facts: LoweringFacts) -> Iterator[_Row]:
    stock = facts.stock or StockFacts()
    meaning = "This is the size of the .pte." + (" It goes into flash." if facts.stock else "")
    yield "File size", units.size(facts.file_bytes), meaning + _by_stock(stock.file_bytes)
    meaning = "The runtime sets this aside for activations and state. Weights come on top."
    yield "Planned memory", units.size(facts.planned_bytes), meaning + _by_stock(stock.planned_bytes)
    if facts.delegate_bytes is not None:
        meaning = "The delegate allocates this for its own activations."
        yield "Delegate memory", units.size(facts.delegate_bytes), meaning
    if facts.npu_sram_bytes is not None:
        meaning = "The NPU's compiler estimates this." + _by_stock(stock.npu_sram_bytes)
        yield "NPU SRAM", units.size(facts.npu_sram_bytes), meaning
    if stock.failure:
        yield "Stock lowering", "fails", stock.failure
    if len(facts.backends) > 1:
        yield "Backends", str(len(facts.backends)), f"The runtime must link {' and '.join(facts.backends)}."
    yield outside_the_delegate(facts)
    if facts.shared_state:
        meaning = "The methods share these, so only a loader that shares arenas takes the file."
        yield "Shared state", units.counted(len(facts.shared_state), "buffer"), meaning
