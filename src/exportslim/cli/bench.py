"""``exportslim bench``: stock lowering against ours, on this machine's runtime."""

import functools
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace

from torch.export import ExportedProgram

from exportslim.backends.registry import get_target
from exportslim.benchmarking.comparison import OURS, STOCK, Comparison, Entry
from exportslim.benchmarking.positions import Stretch, time_by_position
from exportslim.cli import steps
from exportslim.cli.screen import Screen
from exportslim.errors import InputError
from exportslim.lowering.executorch.profiling import Profile
from exportslim.lowering.stock import lower_stock
from exportslim.report import units
from exportslim.report.outcome import outside_the_delegate
from exportslim.report.record import Timing
from exportslim.report.table import Table
from exportslim.verification.inputs import read_calls
from exportslim.verification.on_runtime import obstacle_for_target, runtime_inputs

# Each measure has a function that reads it off an entry, and one that shows it.
_MEASURES: dict[str, tuple[Callable[[Entry], float], Callable[[float], str]]] = {
    "Time of a call": (lambda entry: entry.latency.median, units.duration),
    "File size": (lambda entry: len(entry.pte), units.size),
    "Planned memory": (lambda entry: entry.planned_bytes, units.size),
    "Time to lower (CPU)": (lambda entry: entry.lowering_seconds, units.duration),
}


def run(options: Namespace, screen: Screen) -> None:
    bench(steps.load(options, screen).program, options, screen)


def bench(program: ExportedProgram, options: Namespace, screen: Screen) -> None:
    target = get_target(options.target or "xnnpack")
    if obstacle := obstacle_for_target(target):
        raise InputError(f"{obstacle} Use inspect for estimates.")
    calls = steps.calls(program, options, screen)
    flat = [runtime_inputs(call.values) for call in read_calls(program, calls)] if calls else []
    with screen.step("Loading ExecuTorch"):
        comparison = Comparison(program, options.threads)
    if flat:
        comparison.inputs = flat[0]
    with steps.lowering(target, screen):
        lowered = comparison.add_ours(target=target, kernels=options.kernels, **steps.pass_options(options))
    verdict = steps.verdict(program, lowered, calls, options, screen)
    with screen.step("Lowering as stock ExecuTorch does"):
        comparison.add_baseline(STOCK, functools.partial(lower_stock, target=target))
    with screen.step("Timing"):
        comparison.measure(options.rounds)

    ratio = comparison.speedup(OURS)
    timing = Timing(comparison.entries[OURS].latency.median, ratio.median if ratio else None, options.threads)
    steps.save_report(replace(lowered.report, timing=timing), options, screen)

    if ratio:
        where = " on the first call" if len(flat) > 1 else ""
        screen.say(f"Speedup over stock lowering{where}: {ratio.show('{:.2f}x'.format)}", "bold")
        screen.say("That is the median over the rounds of timing, and the range of the middle half.\n", "dim")
    else:
        screen.say(f"Stock ExecuTorch fails on this model: {comparison.failures[STOCK]}\n", "bold")
    names = [name for name in (STOCK, OURS) if name in comparison.entries]
    screen.show(_side_by_side({name: comparison.entries[name] for name in names}, options.threads))
    if len(flat) > 1:
        with screen.step("Timing the calls in order"):
            files = {name: comparison.entries[name].pte for name in names}
            stretches = time_by_position(files, flat, options.top, options.rounds)
        screen.show(_by_position(stretches, names))
    assert lowered.report.lowering
    screen.say("{}: {}. {}".format(*outside_the_delegate(lowered.report.lowering)))
    screen.say(verdict)
    if options.profile:
        with screen.step("Profiling"):
            tables = [_by_operator(name, comparison.profile(name)).top(options.top) for name in names]
        screen.say("")
        screen.show(*tables)


def _side_by_side(entries: dict[str, Entry], threads: int) -> Table:
    rows = []
    for label, (read, show) in _MEASURES.items():
        values = list(map(read, entries.values()))
        rows.append([label, *map(show, values), units.change(*values) if STOCK in entries else ""])
    title, figures = f"On this machine, with {units.counted(threads, 'thread')}", [*entries, "Change"]
    note = "Planned memory is what the runtime sets aside. Weights and the delegate's own memory come on top."
    return Table(title, ["Measure", *figures], rows, figures, note=note)


def _by_position(stretches: list[Stretch], names: list[str]) -> Table:
    rows = []
    for stretch in stretches:
        first, last, seconds = stretch.calls[0], stretch.calls[-1], stretch.seconds
        speedup = f"{seconds[STOCK] / seconds[OURS]:.2f}x" if STOCK in seconds else ""
        calls = str(first) if first == last else f"{first} to {last}"
        rows.append([calls, *(units.duration(seconds[name]) for name in names), speedup])
    return Table("Median latency by position", ["Calls", *names, "Speedup"], rows, [*names, "Speedup"])


def _by_operator(name: str, profile: Profile) -> Table:
    rows = [
        [
            operator.name,
            "delegate" if operator.delegated else "outside",
            units.count(operator.calls),
            units.duration(operator.seconds),
            f"{operator.seconds / (profile.seconds or 1):.1%}",
        ]
        for operator in profile.operators
    ]
    title = f"Time by operator, {name}: {profile.share_outside_delegates:.1%} outside delegates"
    figures = ["Calls", "Time", "Share"]
    return Table(title, ["Operator", "Where", *figures], rows, figures)
