"""Reading the user's calls in any of their forms, and checking each against the program.

A tuple, a dict or a lone tensor is one call. A list or any other iterable is successive calls.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.export import ExportedProgram

from exportslim.errors import InputError
from exportslim.graph import private, sizes
from exportslim.verification.calls import Call, declared_inputs, flattened, laid_out_like
from exportslim.verification.execution import Programs

MOST_CALLS = 4096


def read_calls(programs: ExportedProgram | Programs, inputs: Any, to_calibrate: bool = False) -> list[Call]:
    """Return the calls in the order of use.

    Args:
        inputs: For several methods, ``(method, call)`` pairs, or a dict of calls by method.
        to_calibrate: Whether to refuse NaN, and to copy each tensor into the program's memory format.
    """
    is_limited = to_calibrate or not isinstance(inputs, list)  # Another iterable may never end.
    if isinstance(programs, ExportedProgram):
        programs, inputs = {"forward": programs}, {"forward": inputs}
    if isinstance(inputs, Mapping):
        inputs = ((name, call) for name, each in inputs.items() for call in _successive(each))
    calls = []
    for index, pair in enumerate(_successive(inputs)):
        if index == MOST_CALLS and is_limited:
            raise InputError(f"The inputs have more than {MOST_CALLS} calls. A few dozen are usually enough.")
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)
        if not is_pair or pair[0] not in programs:
            raise InputError(
                f"Call {index} names none of the methods {list(programs)}. "
                "Pass (method, call) pairs in the order of use, or a dict of calls by method."
            )
        method, call = pair
        try:
            calls.append(Call(checked_call(programs[method], call, to_calibrate), method=method))
        except InputError as error:
            which = f", of {method}" if len(programs) > 1 else ""
            raise InputError(f"Call {index}{which}: {error}") from None
    if not calls:
        raise InputError("The list of inputs is empty. Pass at least one call, or None for the example.")
    return calls


def checked_call(program: ExportedProgram, call: Any, to_calibrate: bool) -> dict[str, Any]:
    """Return one call's flat arguments by name, in the program's dtypes."""
    arguments, symbols, checked = _by_name(program, call), dict[Any, int](), {}
    for name, declared in declared_inputs(program).items():
        checked[name] = value = _checked(program, name, arguments[name], declared, symbols)
        if to_calibrate and isinstance(value, Tensor):
            if value.isnan().any():
                raise InputError(f"{name} holds NaN. Leave that call out, or mend what made it.")
            # An iterator may fill one buffer again for each call.
            checked[name] = laid_out_like(declared, value.detach().cpu().clone())
    return checked


def _successive(inputs: Any) -> Iterable[Any]:
    if isinstance(inputs, str | bytes) or hasattr(inputs, "__fspath__"):
        raise InputError(f"The inputs are the text {inputs!r}. Pass tensors: load or tokenize it first.")
    can_iterate = isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")
    is_one_call = isinstance(inputs, tuple | Mapping | Tensor | numpy.ndarray) or not can_iterate
    return [inputs] if is_one_call else inputs


def _by_name(program: ExportedProgram, call: Any) -> Mapping[str, Any]:
    """Flatten a call. A ``DataLoader`` makes lists of tuples, and a tokenizer names positional arguments."""
    if isinstance(call, Mapping) and call.keys() == declared_inputs(program).keys():
        return call
    if isinstance(call, Mapping):
        return flattened(program, call, dict(call))
    return flattened(program, tuple(call), call) if isinstance(call, list) else flattened(program, call)


def _checked(program: ExportedProgram, name: str, value: Any, declared: Any, symbols: dict[Any, int]) -> Any:
    if not isinstance(declared, Tensor):
        if isinstance(value, Tensor | numpy.ndarray):
            value = value.item() if value.ndim == 0 else value.tolist()
        is_literal = declared is None or isinstance(declared, int | float | str)
        if is_literal and value != declared:
            raise InputError(f"{name} is {value!r}, but the program was exported for {declared!r} alone.")
        return value
    if isinstance(value, numpy.ndarray):
        value = tensor_from(value, name)
    if not isinstance(value, Tensor):
        raise InputError(f"{name} is a {type(value).__name__}, but the program takes a tensor.")
    if not fits_shape(program, declared, value.shape, symbols):
        raise InputError(
            f"{name} has the shape {list(value.shape)}, but the program takes "
            f"{shape_in_words(program, declared)}. Reshape it, or export with dynamic_shapes."
        )
    return value if value.dtype == declared.dtype else _cast(name, value, declared.dtype)


def tensor_from(array: numpy.ndarray, name: str) -> Tensor:
    if array.dtype.kind not in "biufc":
        raise InputError(f"{name} holds {array.dtype}, not numbers. Save an array of numbers.")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def _cast(name: str, value: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a float to another width, or an integer that fits. Integers for floats may be raw pixels."""
    cast = value.detach().to(dtype)
    if dtype.is_floating_point or dtype.is_complex:
        is_kept = value.is_floating_point() and torch.equal(cast.isfinite(), value.isfinite())
    else:
        is_kept = not value.is_complex() and torch.equal(cast.to(value.dtype), value)
    if not is_kept:
        raise InputError(
            f"{name} is {value.dtype}, but the program takes {dtype}. "
            "Prepare it as the model's real inputs are."
        )
    return cast


def fits_shape(
    program: ExportedProgram, declared: Tensor, shape: Iterable[int], symbols: dict[Any, int]
) -> bool:
    """Whether a shape fits. ``symbols`` has the sizes of the call's earlier arguments, and gains these."""
    shape = list(shape)
    if len(shape) != declared.dim():
        return False
    for size, wanted in zip(shape, declared.shape, strict=True):
        low, high = bounds_of(program, wanted)
        # Export says 2 where it has only set 0 and 1 aside.
        is_in_range = (size >= low or (low == 2 and high != low)) and (high is None or size <= high)
        if not is_in_range or symbols.setdefault(sizes.key(wanted), size) != size:
            return False
    return True


def bounds_of(program: ExportedProgram, size: sizes.Size) -> tuple[int, int | None]:
    """Return the least and the greatest value of an input's size. None is no limit."""
    if sizes.is_static(size):
        return (int(sizes.simplified(size)),) * 2
    assert isinstance(size, torch.SymInt)
    bounds = program.range_constraints.get(private.expression_of(size))
    if bounds is None:
        return 0, None
    return int(bounds.lower), int(bounds.upper) if bounds.upper.is_Integer else None


def outgrows_example(program: ExportedProgram, call: Call) -> bool:
    """Whether a size without an upper bound is above the example's, for which a ``.pte`` plans its memory."""
    return any(
        bounds_of(program, size)[1] is None and given > sizes.hint(size)
        for declared, value in zip(declared_inputs(program).values(), call.values, strict=True)
        if isinstance(declared, Tensor)
        for size, given in zip(declared.shape, value.shape, strict=True)
    )


def shape_in_words(program: ExportedProgram, declared: Tensor) -> str:
    def in_words(size: sizes.Size) -> str:
        low, high = bounds_of(program, size)
        return str(low) if low == high else f"{size} ({low} to {'any' if high is None else high})"

    return f"[{', '.join(map(in_words, declared.shape))}]"
