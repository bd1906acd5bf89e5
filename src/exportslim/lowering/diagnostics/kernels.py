"""Saying at export what would show on the device: a missing kernel, or a fallback that dominates."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.errors import InputError
from exportslim.graph import sizes
from exportslim.graph.control_flow import nodes_at_any_depth
from exportslim.graph.journal import label_of, module_of, source_line_of
from exportslim.graph.nodes import arguments, shape_of
from exportslim.lowering.executorch.operators import kernel_name
from exportslim.lowering.kernels import Kernels, needs_kernel
from exportslim.ops.work import Kind, Work, work_of
from exportslim.report.lowering_facts import LoweringFacts, MissingKernel, SlowFallback
from exportslim.report.tally import Tally

_LINK = "Link a kernel for it into the runtime and list it in kernels=, or compute it outside the model"
_AVOID = "Give the call other operands, or compute it outside the model"
_DEFINE = "Import a module that registers one and link its kernel, or compute it outside the model"

# Nanoseconds on one x86 core, from the kernels of ExecuTorch 1.6's wheel. Only their ratios matter much.
_PER_ELEMENT = {
    **dict.fromkeys(("permute", "where", "clamp", "exp", "log", "sin", "cos", "erf", "log1p", "pow"), 12),
    **dict.fromkeys(("gather", "scatter", "scatter_add", "flip", "_softmax", "_log_softmax"), 20),
    **dict.fromkeys(("upsample_bilinear2d", "grid_sampler_2d", "topk"), 25),
    **dict.fromkeys(("index", "index_put"), 45),
    **dict.fromkeys(("embedding", "index_select", "slice", "cat", "clone"), 1),
}
_PER_OTHER_ELEMENT = 4
_PER_POOLED_ELEMENT = 12
_PER_OPERATION = {"mm": 0.05, "bmm": 0.05, "linear": 0.05}
_PER_OTHER_OPERATION = 1
_DELEGATE_PER_OPERATION, _DELEGATE_PER_BYTE = 0.025, 0.1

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
    times = {place: sum(_nanoseconds(*call) for call in calls) for place, calls in by_place.items()}
    outside = [work for calls in by_place.values() for _, work in calls]
    operations = max(whole.arithmetic - sum(work.arithmetic for work in outside), 0)
    written = max(whole.bytes_written - sum(work.bytes for work in outside), 0)
    total = sum(times.values()) + operations * _DELEGATE_PER_OPERATION + written * _DELEGATE_PER_BYTE
    for (operator, source), time in times.items():
        if time >= max(_DOMINANT_SHARE * total, _NOTICEABLE_NANOSECONDS):
            first, _ = by_place[operator, source][0]
            yield SlowFallback(method, operator, module_of(first), source, round(time / total, 2))


def _nanoseconds(node: Node, work: Work) -> float:
    if work.kind is Kind.CONTRACTION:
        return work.arithmetic * _PER_OPERATION.get(work.operator, _PER_OTHER_OPERATION)
    if window := arguments(node).get("kernel_size"):
        taps = math.prod(window) if len(window) > 1 else window[0] ** 2
        return sizes.hinted_numel(work.shape) * taps * _PER_POOLED_ELEMENT
    elements = max(work.elements, work.arithmetic)
    if work.operator == "gather":
        elements = work.elements
    elif work.operator in ("scatter", "scatter_add", "index_put"):  # the rest is one plain copy
        given = arguments(node)
        elements = sizes.hinted_numel(shape_of(given["index"] if "index" in given else given["values"]))
    return elements * _PER_ELEMENT.get(work.operator, _PER_OTHER_ELEMENT)


def warnings_of(facts: LoweringFacts) -> list[str]:
    """Return one warning for each source line and cause, however many layers share it."""
    rows = {(row.operator, row.source, row.problem): row for row in reversed(facts.missing_kernels)}
    missing = [f"The file will not run as it is. {row}" for row in reversed(rows.values())]
    return [*missing, *map(str, facts.slow_fallbacks)]
