"""A call of a program, and the calls that need no input from the user: the example, and made-up ones."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from exportslim.errors import InputError
from exportslim.graph import private, sizes
from exportslim.graph.nodes import placeholders
from exportslim.verification.trees import leaves_if_shaped_like

_SIZE_WITHOUT_EXAMPLE = 8


@dataclass(frozen=True)
class Call:
    """Flat arguments by name. A call that is ``optional`` is dropped if the original refuses it."""

    arguments: dict[str, Any]
    description: str = "the given inputs"
    optional: bool = False
    method: str = "forward"

    @property
    def values(self) -> list[Any]:
        return list(self.arguments.values())


def declared_inputs(program: ExportedProgram) -> dict[str, Any]:
    """Return the fake value, or the literal, of each flat argument."""
    pairs = zip(placeholders(program.graph), program.graph_signature.input_specs, strict=True)
    return {node.name: node.meta.get("val") for node, spec in pairs if spec.kind is InputKind.USER_INPUT}


def example_call(program: ExportedProgram) -> Call:
    if program.example_inputs is not None:
        return Call(flattened(program, program.example_inputs), "the example inputs")
    generator = torch.Generator().manual_seed(0)
    made = {name: _made_up(program, value, generator) for name, value in declared_inputs(program).items()}
    return Call(made, "made-up inputs")


def varied_calls(example: Call) -> list[Call]:
    """Return a random variant of an example that is constant, since equal values hide wrong indexing."""
    tensors = {name: x for name, x in example.arguments.items() if isinstance(x, torch.Tensor) and x.numel()}
    floats = {name: x for name, x in tensors.items() if x.is_floating_point()}
    if not floats or any((x != x.flatten()[0]).any() for x in tensors.values()):
        return []
    generator = torch.Generator().manual_seed(0)
    fresh = {
        k: torch.empty_like(x).copy_(torch.rand(x.shape, generator=generator)) for k, x in floats.items()
    }
    return [Call(example.arguments | fresh, "random values", optional=True)]


def nested(program: ExportedProgram, arguments: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """Return the ``(args, kwargs)`` that the program's module takes."""
    return program.call_spec.in_spec.unflatten(arguments.values())


def flattened(program: ExportedProgram, *forms: Any) -> dict[str, Any]:
    """Read the first form that fits as ``(args, kwargs)``, arguments, keywords or a lone argument."""
    names, spec = list(declared_inputs(program)), program.call_spec.in_spec
    readings: list[Any] = []
    for call in forms:
        readings += [call, (call, {}), ((), call), ((call,), {})]
    for reading in readings:
        if (flat := leaves_if_shaped_like(spec, reading)) is not None:
            return dict(zip(names, flat, strict=True))
    args, kwargs = spec.unflatten(names)
    raise InputError(
        f"The inputs do not fit the program, which takes args={args}, kwargs={kwargs}. "
        "Pass a tuple of arguments, a dict of keywords, or (args, kwargs); or a list of such calls."
    )


def _made_up(program: ExportedProgram, declared: Any, generator: torch.Generator) -> Any:
    if not isinstance(declared, torch.Tensor):
        return _plausible_size(program, declared) if isinstance(declared, torch.SymInt) else declared
    shape = [_plausible_size(program, size) for size in declared.shape]
    if declared.is_floating_point() or declared.is_complex():
        values = torch.randn(shape, generator=generator)
    else:  # valid as a mask, and as an index into nearly anything
        values = torch.randint(2, shape, generator=generator)
    return laid_out_like(declared, values.to(declared.device, declared.dtype))


def _plausible_size(program: ExportedProgram, size: sizes.Size) -> int:
    if sizes.is_static(size):
        return sizes.simplified(size)
    if (example := private.example_of(size)) is not None:
        return int(example)
    expression = private.expression_of(size)
    bounds = {symbol: program.range_constraints[symbol] for symbol in expression.free_symbols}
    return int(
        expression.subs({s: min(max(b.lower, _SIZE_WITHOUT_EXAMPLE), b.upper) for s, b in bounds.items()})
    )


def laid_out_like(model: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return the values with their axes in memory in the order of the model's."""
    strides = [sizes.hint(stride) for stride in model.stride()]
    if 0 in strides:
        return values
    order = sorted(range(model.dim()), key=lambda axis: -strides[axis])
    return torch.empty_permuted(values.shape, order, dtype=values.dtype, device=values.device).copy_(values)
