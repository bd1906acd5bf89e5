"""All that a caller can see of a program, call after call."""

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from exportslim.errors import ExportslimError, InputError, is_out_of_memory, summary_of
from exportslim.graph import private
from exportslim.graph.signature import bytes_by_element, is_plain
from exportslim.progress import track
from exportslim.verification.calls import Call
from exportslim.verification.distance import opposite_zeros
from exportslim.verification.execution import Execution
from exportslim.verification.instance import Instance
from exportslim.verification.on_runtime import Session
from exportslim.verification.snapshots import BLOCK, Snapshots
from exportslim.verification.trees import named_leaves

_FORMATS = {
    "contiguous": torch.contiguous_format,
    "channels_last": torch.channels_last,
    "channels_last_3d": torch.channels_last_3d,
}


@dataclass(frozen=True)
class Observation:
    """What one call did. The runtime shows values alone, so it leaves the other fields empty.

    Attributes:
        outputs: By names such as ``output[0]``.
        written: The inputs and state that differ from how they began, as ``input x`` or ``state cache``.
        aliases: Each output with what shares its memory.
        formats: The memory formats that each output has. A tensor with unit axes has several.
        generator: The state of the random generator after the call.
    """

    outputs: dict[str, Any]
    written: Snapshots
    aliases: frozenset[tuple[str, str]] = frozenset()
    formats: dict[str, list[str]] = field(default_factory=dict)
    generator: torch.Tensor | None = None

    @property
    def values(self) -> Mapping[str, Any]:
        """The outputs and then the writes, each of which is rebuilt only when it is read."""
        return ChainMap(cast(Any, self.written), self.outputs)


class CallFailed(ExportslimError):
    """A program raised. Whose fault that is depends on which program, and on which call."""

    def __init__(self, index: int, error: Exception):
        super().__init__(summary_of(error))
        self.index = index


@contextlib.contextmanager
def attempt(index: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise CallFailed(index, error) from error


def observe(
    instance: Instance, calls: Sequence[Call], seed: int = 0, with_state: bool = True
) -> list[Observation]:
    """Make the calls in order, each on copies of its arguments."""
    seen: list[Observation] = []
    earlier: list[torch.Tensor] = []
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        for index, call in track("Running in PyTorch", calls):
            with attempt(index):
                results = instance(*call.values)
                outputs = named_leaves(
                    "output", instance.program.call_spec.out_spec.unflatten(results.outputs)
                )
            tensors = _tensors(outputs)
            inputs = _tensors(dict(zip(call.arguments, results.arguments, strict=True)))
            written = _changed("input", call.arguments, inputs, Snapshots())
            if with_state:
                _changed("state", instance.start, instance.tensors, written)
            others = [(f"input {name}", x) for name, x in inputs.items()]
            others += [("the program's state", x) for x in instance.tensors.values()]
            others += [("an earlier call's output", x) for x in earlier]
            snapshot = outputs | {name: x.clone() for name, x in tensors.items()}
            formats = {name: _formats(x) for name, x in tensors.items()}
            generator = torch.default_generator.get_state()
            seen.append(Observation(snapshot, written, _aliases(tensors, others), formats, generator))
            earlier += tensors.values()
    return seen


def observe_file(
    runner: Session | Execution, method: str, calls: Sequence[Call], wanted: Sequence[Observation]
) -> list[Observation]:
    """Make the calls on a lowered method. Its results are flat, so they take the names of the wanted ones."""
    seen = []
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        for index, (call, want) in track("Running the file", list(zip(calls, wanted, strict=True))):
            with attempt(index):
                results = runner.run(method, call.values)
            names = itertools.chain(want.outputs, (f"extra output {n}" for n in itertools.count()))
            returned = zip(names, results.outputs, strict=False)
            outputs = {name: _as_eager(value, want.outputs.get(name)) for name, value in returned}
            inputs = _tensors(dict(zip(call.arguments, results.arguments, strict=True)))
            seen.append(Observation(outputs, _changed("input", call.arguments, inputs, Snapshots())))
    return seen


def _as_eager(value: Any, like: Any) -> Any:
    """Return a copy of an output, as a number if PyTorch gives one, since ExecuTorch may give a tensor."""
    if not isinstance(value, torch.Tensor):
        return value
    return type(like)(value.item()) if isinstance(like, int | float) and value.numel() == 1 else value.clone()


def identical(a: Any, b: Any) -> bool:
    """Whether all elements are equal, with NaN equal to NaN and -0.0 unequal to 0.0."""
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return type(a) is type(b) and (repr(a) == repr(b) if isinstance(a, float) else a == b)
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.numel() > BLOCK and len(a) > 1 and is_plain(a) and is_plain(b):  # A difference ends it early.
        return all(map(identical, a.tensor_split(2), b.tensor_split(2)))
    if a.numel() > BLOCK and is_plain(a) and is_plain(b):
        return identical(a[0], b[0])
    if is_plain(a) and is_plain(b) and torch.equal(bytes_by_element(a), bytes_by_element(b)):
        return True
    return bool(equal_elements(a, b).all())


def equal_elements(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return ((a == b) | ((a != a) & (b != b))) & ~opposite_zeros(a, b)


def _tensors(values: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}


def _changed(
    kind: str, start: Mapping[str, Any], now: Mapping[str, torch.Tensor], kept: Snapshots
) -> Snapshots:
    """Add to the snapshots each tensor that differs from how it began."""
    for name, x in now.items():
        if not _is_same_memory(start[name], x) and not identical(start[name], x):
            kept.add(f"{kind} {name}", start[name], x)
    return kept


def _is_same_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether this is a weight that the program was lent, since it cannot write it."""
    return is_plain(a) and is_plain(b) and a.is_set_to(b)


def _aliases(
    outputs: Mapping[str, torch.Tensor], others: list[tuple[str, torch.Tensor]]
) -> frozenset[tuple[str, str]]:
    holders: dict[int, set[str]] = {}
    found = set()
    for position, (name, tensor) in enumerate([*others, *outputs.items()]):
        if tensor.numel() and tensor.layout is torch.strided:
            sharers = holders.setdefault(private.storage_id(tensor), set())
            if position >= len(others):
                found |= {(name, other) for other in sharers}
            sharers.add(name)
    return frozenset(found)


def _formats(tensor: torch.Tensor) -> list[str]:
    strided = tensor.layout is torch.strided
    return [name for name, form in _FORMATS.items() if strided and tensor.is_contiguous(memory_format=form)]
