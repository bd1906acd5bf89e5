"""The file formats of ``--inputs``. The calls in them are checked as those of the Python API are."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.export import ExportedProgram

from exportslim.cli.paths import input_files
from exportslim.errors import InputError, summary_of
from exportslim.extras import require_extra
from exportslim.graph import sizes
from exportslim.verification.calls import declared_inputs, nested
from exportslim.verification.inputs import MOST_CALLS, checked_call, fits_shape, shape_in_words, tensor_from

_UNNAMED = re.compile(r"arr_\d+")  # what numpy.savez calls its positional arguments


def load_calls(path: Path, program: ExportedProgram) -> list[Any]:
    """Return successive calls as ``(args, kwargs)``, each checked against the program."""
    calls: list[Any] = []
    for file in input_files(path):
        try:
            for index, call in enumerate(_calls_in(_load(file), program)):
                if len(calls) == MOST_CALLS:
                    raise InputError(
                        f"There are more than {MOST_CALLS} calls. A few dozen are usually enough."
                    )
                try:
                    calls.append(nested(program, checked_call(program, call, to_calibrate=True)))
                except InputError as error:
                    raise InputError(f"Call {index}: {error}") from None
        except InputError as error:
            raise InputError(f"{file}: {error}") from error.__cause__
    if not calls:
        raise InputError(f"{path} holds no calls. Save at least one.")
    return calls


def _load(file: Path) -> Any:
    suffix = file.suffix.lower()
    if suffix == ".safetensors":
        require_extra("quantize", "safetensors", ["safetensors"])
    try:
        if suffix == ".safetensors":
            import safetensors.torch

            return safetensors.torch.load_file(os.fspath(file))
        if suffix in (".pt", ".pth"):
            return torch.load(file, map_location="cpu", weights_only=True)
        with file.open("rb") as opened:
            loaded = numpy.load(opened, allow_pickle=False)
            return loaded if isinstance(loaded, numpy.ndarray) else dict(loaded)
    except Exception as error:
        raise InputError(
            f"It cannot be read as {suffix}: {summary_of(error)}. It is damaged, of another format, or holds "
            "Python objects. Save plain arrays or tensors; calls of different shapes go in a folder."
        ) from error


def _calls_in(content: Any, program: ExportedProgram) -> Iterator[Any]:
    """Yield a list's items as calls. Anything else may hold several calls along its arrays' first axis."""
    declared = declared_inputs(program)
    tensors = {name: value for name, value in declared.items() if isinstance(value, Tensor)}
    if _is_unnamed(content):
        content = tuple(
            content[key] for key in sorted(content, key=lambda key: int(key.removeprefix("arr_")))
        )
        content = list(content) if len(declared) == 1 < len(content) else content
    if isinstance(content, list):
        yield from content
    elif (arrays := _by_name(content, list(tensors), list(declared))) is None:
        yield content  # nested, as the program's arguments may be
    else:
        parts = {name: _split(name, arrays[name], like, program) for name, like in tensors.items()}
        counts = {name: len(each) for name, each in parts.items()}
        if len(set(counts.values())) > 1:
            raise InputError(f"Its arrays hold different numbers of calls: {counts}. Save as many of each.")
        literals = {name: arrays.get(name, value) for name, value in declared.items() if name not in tensors}
        for values in zip(*parts.values(), strict=True):
            yield literals | dict(zip(parts, values, strict=True))


def _is_unnamed(content: Any) -> bool:
    return isinstance(content, Mapping) and {bool(_UNNAMED.fullmatch(str(key))) for key in content} == {True}


def _by_name(content: Any, needed: list[str], known: list[str]) -> dict[str, Any] | None:
    """Return flat arrays under the program's names for them, or None if the content is not such."""
    if isinstance(content, Tensor | numpy.ndarray):
        content = (content,)
    values = list(content.values()) if isinstance(content, Mapping) else content
    if not isinstance(values, tuple | list) or not all(isinstance(x, Tensor | numpy.ndarray) for x in values):
        return None
    if isinstance(content, Mapping) and set(needed) <= content.keys() <= set(known):
        return dict(content)
    if isinstance(content, Mapping) and not len(content) == len(known) == 1:  # a lone array has any name
        raise InputError(f"It has the keys {list(content)}, but the program takes {needed}. Use those names.")
    if len(values) != len(needed):
        raise InputError(
            f"It has {len(values)} unnamed arrays, but the program takes {needed}. Use those names."
        )
    return dict(zip(needed, values, strict=True))


def _split(name: str, array: Any, declared: Tensor, program: ExportedProgram) -> list[Tensor]:
    """Return one call's value, or those of calls that are stacked, or joined along the batch axis."""
    values = tensor_from(array, name) if isinstance(array, numpy.ndarray) else array
    if values.dim() == declared.dim() + 1:
        return list(values[: MOST_CALLS + 1])
    if values.dim() and declared.dim() and not fits_shape(program, declared, values.shape, {}):
        batch = max(sizes.hint(declared.shape[0]), 1)
        if len(values) % batch == 0 and fits_shape(program, declared, (batch, *values.shape[1:]), {}):
            return list(values.unflatten(0, (-1, batch))[: MOST_CALLS + 1])
        raise InputError(
            f"{name} has the shape {list(values.shape)}, but the program takes "
            f"{shape_in_words(program, declared)}. Save one call, or several along a new first axis."
        )
    return [values]
