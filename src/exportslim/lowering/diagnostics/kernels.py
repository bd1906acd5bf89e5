"""Saying at export what would show on the device: a missing kernel, or a fallback that dominates."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.backends.quantization import Precision
from exportslim.backends.timing import X86, portable_time
from exportslim.errors import InputError
from exportslim.graph.control_flow import nodes_at_any_depth
from exportslim.graph.journal import label_of, module_of, source_line_of
from exportslim.lowering.executorch.operators import kernel_name
from exportslim.lowering.kernels import Kernels, needs_kernel
from exportslim.ops.work import Kind, Work, work_of
from exportslim.report.lowering_facts import LoweringFacts, MissingKernel, SlowFallback
from exportslim.report.tally import Tally

_LINK = "Link a kernel for it into the runtime and list it in kernels=, or compute it outside the model"
_AVOID = "Give the call other operands, or compute it outside the model"
_DEFINE = "Import a module that registers one and link its kernel, or compute it outside the model"

_DOMINANT_SHARE, _NOTICEABLE_NANOSECONDS = 1 / 3, 1e6


def missing_kernels(programs: Mapping[str, ExportedProgram], kernels: Kernels) -> tuple[MissingKernel, ...]:
    """Return the calls that the runtime cannot run.

    Raises:
        InputError: One of them cannot even be written to the file.
    """
    found = []
    for method, program in programs.items():
        for node in filter(needs_kernel, nodes_at_any_depth(program.graph_module)):
            if problem := kernels.problem(node):
                place = (method, label_of(node), module_of(node), source_line_of(node))
                if kernel_name(node.target) is None:
                    raise InputError(f"Cannot lower {MissingKernel(*place, problem, _DEFINE)}")
                found.append(MissingKernel(*place, problem, _AVOID if kernels.links(node) else _LINK))
    return tuple(dict.fromkeys(found))


def with_emitters_own(
    missing: tuple[MissingKernel, ...], needed: Mapping[str, Iterable[str]], kernels: Kernels
) -> tuple[MissingKernel, ...]:
    """Return the rows, and one for each absent kernel that only emission calls, as for a loop's copies."""
    named = {word for row in missing for word in row.problem.split()}
    return missing + tuple(
        MissingKernel(
            method, name, "", "", f"The runtime has no kernel for {name}", "Link it, and list it in kernels="
        )
        for method, names in needed.items()
        for name in names
        if not kernels.has(name) and name not in named
    )


def slow_fallbacks(method: str, program: ExportedProgram, whole: Tally) -> Iterator[SlowFallback]:
    """Yield the source lines whose undelegated calls dominate. ``whole`` is the work before delegation."""
    by_place: dict[tuple[str, str], list[tuple[Node, Work]]] = defaultdict(list)
    for node in filter(needs_kernel, nodes_at_any_depth(program.graph_module)):
        if (work := work_of(node)) and work.kind is not Kind.VIEW:
            by_place[label_of(node), source_line_of(node)].append((node, work))
    times = {place: sum(portable_time(work) for _, work in calls) for place, calls in by_place.items()}
    outside = [work for calls in by_place.values() for _, work in calls]
    operations = max(whole.arithmetic - sum(work.arithmetic for work in outside), 0)
    written = max(whole.bytes_written - sum(work.bytes for work in outside), 0)
    total = sum(times.values()) + operations * X86.product[Precision.FLOAT] + written * X86.permuted_byte
    for (operator, source), time in times.items():
        if time >= max(_DOMINANT_SHARE * total, _NOTICEABLE_NANOSECONDS):
            first, _ = by_place[operator, source][0]
            yield SlowFallback(method, operator, module_of(first), source, round(time / total, 2))


def warnings_of(facts: LoweringFacts) -> list[str]:
    """Return one warning for each source line and cause, however many layers share it."""
    rows = {(row.operator, row.source, row.problem): row for row in reversed(facts.missing_kernels)}
    missing = [f"The file will not run as it is. {row}" for row in reversed(rows.values())]
    return [*missing, *map(str, facts.slow_fallbacks)]
