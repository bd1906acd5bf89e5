"""The example again, at other sizes of its dynamic dimensions."""

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from exportslim.graph import private, sizes
from exportslim.verification.calls import Call, declared_inputs, laid_out_like

_Sizes = dict[sympy.Symbol, int]
_Resize = Callable[[torch.Tensor, list[int]], torch.Tensor]
_NEARBY = 16


def resized_calls(program: ExportedProgram, example: Call, unbounded_may_grow: bool) -> list[Call]:
    """Return calls at the smallest sizes, at unequal sizes near the example's, and at double sizes.

    A ``.pte`` plans a dimension that has no upper bound at the example's size, so there it cannot grow.
    """
    declared = declared_inputs(program)
    at_example = _example_sizes(declared, example)
    smallest, nearby, doubled = {}, {}, {}
    for offset, (symbol, size) in enumerate(at_example.items(), start=1):
        low = high = size
        if (bounds := program.range_constraints.get(symbol)) is not None:
            low = max(bounds.lower, 1)
            high = bounds.upper if unbounded_may_grow or bounds.upper.is_Integer else size
        smallest[symbol] = int(low)
        nearby[symbol] = int(size + offset if size + offset <= high else max(size - offset, low))
        doubled[symbol] = int(min(2 * size, high))
    calls, seen = [], [at_example]
    for chosen in (smallest, nearby, doubled):
        if chosen not in seen:
            seen.append(chosen)
            calls.append(_at(chosen, declared, example, _tiled))
    return calls


def calls_of_many_sizes(program: ExportedProgram, example: Call) -> list[Call]:
    """Return calls without data, for guards to judge. One dimension changes at a time, or all alike."""
    declared = declared_inputs(program)
    at_example = _example_sizes(declared, example)
    steps = [step for step in range(-_NEARBY, _NEARBY + 1) if step] + [2**power for power in range(6, 16)]
    groups = [[symbol] for symbol in at_example] + [list(at_example)] * (len(at_example) > 1)
    choices = [at_example | {s: at_example[s] + step for s in group} for group in groups for step in steps]
    return [_at(each, declared, example, _without_data) for each in choices if min(each.values()) > 1]


def extents_of(value: Any) -> list[Any]:
    """Return a tensor's sizes, or a list of the number itself."""
    return list(value.shape) if isinstance(value, torch.Tensor) else [value]


def _is_dynamic(extent: Any) -> bool:
    return isinstance(extent, torch.SymInt) and not sizes.is_static(extent)


def _example_sizes(declared: dict[str, Any], example: Call) -> _Sizes:
    found: _Sizes = {}
    for name, value in declared.items():
        for extent, actual in zip(extents_of(value), extents_of(example.arguments[name]), strict=True):
            if _is_dynamic(extent) and len((expression := private.expression_of(extent)).free_symbols) == 1:
                (symbol,) = expression.free_symbols
                if roots := sympy.solve(expression - actual, symbol):
                    found[symbol] = int(roots[0])
    return found


def _at(chosen: _Sizes, declared: dict[str, Any], example: Call, resize: _Resize) -> Call:
    def evaluated(extent: Any, otherwise: int) -> int:
        size = private.expression_of(extent).subs(chosen) if _is_dynamic(extent) else None
        return int(size) if size is not None and size.is_number else otherwise

    arguments, words = dict(example.arguments), []
    for name, value in declared.items():
        if any(map(_is_dynamic, extents_of(value))):
            old = arguments[name]
            new = list(map(evaluated, extents_of(value), extents_of(old)))
            arguments[name] = resize(old, new) if isinstance(old, torch.Tensor) else new[0]
            words.append(f"{name} of shape {new}" if isinstance(old, torch.Tensor) else f"{name}={new[0]}")
    return Call(arguments, ", ".join(words), optional=True)


def _without_data(tensor: torch.Tensor, shape: list[int]) -> torch.Tensor:
    return torch.empty([max(size, 0) for size in shape], dtype=tensor.dtype, device="meta")


def _tiled(tensor: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """Resize a tensor by repeating its own values, which keeps token ids and masks valid."""
    values = tensor.detach() if tensor.numel() else tensor.new_zeros(shape)
    for axis, size in enumerate(shape):
        if size != values.shape[axis]:
            values = values.index_select(axis, torch.arange(size, device=values.device) % values.shape[axis])
    return laid_out_like(tensor, values)
