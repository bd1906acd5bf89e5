"""The sizes that memory is planned for, where shapes are dynamic.

Each symbol is planned at its upper bound, or at its example if it has none. ExecuTorch makes that choice for
each whole size, so one unbounded factor plans ``batch * length`` at the example's length too, and a reshape
then holds less than the tensor that it came from.
"""

import math
from collections.abc import Callable, Iterator, Mapping

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from exportslim.errors import LoweringError
from exportslim.graph import sizes
from exportslim.graph.control_flow import flows_in
from exportslim.graph.journal import label_of, module_of, source_line_of
from exportslim.graph.nodes import dtype_of, is_tensor, placeholders, returned, shape_of, value_of
from exportslim.graph.sizes import Shape, Size
from exportslim.lowering import private
from exportslim.report.lowering_facts import describe_call

# The runtime holds a size in 32 bits. Larger bounds are artefacts, such as a slice's "to the end".
_LARGEST_SIZE = 2**31 - 1
_TOO_MANY_BYTES = 1e9


def upper_bound(size: Size) -> int | None:
    """Return the most that a size can be, or None if the program sets no limit."""
    return size if isinstance(size, int) else private.upper_bound(size, _LARGEST_SIZE, use_examples=False)


def planned_size(size: Size) -> int | None:
    """Return what a size is planned at, or None if it depends on data and has no bound."""
    if (bound := upper_bound(size)) is not None:
        return bound
    return private.upper_bound(size, _LARGEST_SIZE, use_examples=True)


def bound_results_of_branches(module: GraphModule) -> None:
    """Bound a size in which two branches differ by the larger. Torch does so only if both are symbols."""
    for flow in flows_in(module):
        for body in flow.bodies:
            bound_results_of_branches(body)
        if flow.call.target is not torch.ops.higher_order.cond:
            continue
        for merged, *own in zip(value_of(flow.call), *(returned(x.graph) for x in flow.bodies), strict=True):
            for axis, size in enumerate(merged.shape if isinstance(merged, torch.Tensor) else ()):
                bounds = [planned_size(shape_of(x)[axis]) for x in own]
                if planned_size(size) is None and None not in bounds:
                    private.limit_size(size, max(bound or 0 for bound in bounds))


def watch_bounds(methods: Mapping[str, ExportedProgram]) -> Callable[[str], None]:
    """Return a check, which takes a stage's name, that each input may still be as large as it may be now.

    Torch answers a question about a dynamic size from the example, and narrows the size's range to fit.
    """
    bounds = [
        (f"axis {axis} of {node.name} in method {method!r}", size, bound)
        for method, program in methods.items()
        for node in filter(is_tensor, placeholders(program.graph))
        for axis, size in enumerate(shape_of(node))
        if isinstance(size, torch.SymInt) and (bound := upper_bound(size)) is not None
    ]

    def check(stage: str) -> None:
        for name, size, bound in bounds:
            if (narrowed := upper_bound(size)) != bound:
                raise LoweringError(
                    f"The stage {stage!r} traced code that holds only while {name} is at most {narrowed}, "
                    f"but it may be {bound}. Export with the smaller maximum, or leave out the pass or the "
                    "partitioner that branches on the size."
                )

    return check


def planned_elements(shape: Shape) -> int:
    return math.prod(planned_size(size) or sizes.hint(size) for size in shape)


def warnings_of_memory(method: str, program: ExportedProgram) -> Iterator[str]:
    """Yield a warning if the bounds of the dynamic sizes make one tensor take gigabytes."""
    dynamic = [x for x in filter(is_tensor, program.graph.nodes) if not sizes.is_static(*shape_of(x))]
    planned = {x: planned_elements(shape_of(x)) * dtype_of(x).itemsize for x in dynamic}
    if planned and planned[largest := max(planned, key=planned.__getitem__)] > _TOO_MANY_BYTES:
        call = describe_call(label_of(largest), module_of(largest), source_line_of(largest))
        yield (
            f"Method {method!r} plans {planned[largest] / 1e9:.1f} GB for the result of {call}, since "
            "memory is planned for the largest call. Export with a lower Dim(name, max=...)."
        )


def warnings_of_bounds(method: str, program: ExportedProgram) -> Iterator[str]:
    """Yield a warning if the file takes an axis of an input only up to its example's size."""
    unbounded = [
        f"axis {axis} of {node.name} (example: {sizes.hint(size)})"
        for node in filter(is_tensor, placeholders(program.graph))
        for axis, size in enumerate(shape_of(node))
        if isinstance(size, torch.SymInt) and upper_bound(size) is None
    ]
    if unbounded:
        yield (
            f"Method {method!r} has no upper bound for {', '.join(unbounded)}. Memory is planned for the "
            "example, so a larger call may fail. Export with torch.export.Dim(name, max=...) to take more."
        )
