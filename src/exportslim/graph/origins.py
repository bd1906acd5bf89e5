"""Copies of written tensors, and which tensor of the user's model each stands for."""

import contextlib
import contextvars
import copy
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch.utils.weak import WeakIdKeyDictionary

from exportslim.graph import private
from exportslim.spooling import bytes_of_storage

_LARGE_BLANK = 1 << 20

_origins = WeakIdKeyDictionary()  # For each storage, an object that it shares with our copies of it.
_own_storages = contextvars.ContextVar[weakref.WeakSet[torch.UntypedStorage] | None]("own", default=None)


def copied(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return copies that share memory as the tensors do, and have the same identities."""
    own = _own_storages.get()
    wanted = {name: x for name, x in tensors.items() if own is None or x.untyped_storage() not in own}
    copies = deep_copy(wanted)
    for name, tensor in copies.items():
        _origins[tensor.untyped_storage()] = _origin_of(tensors[name])
        if own is not None:
            own.add(tensor.untyped_storage())
    return {**tensors, **copies}


@contextlib.contextmanager
def copying_once() -> Iterator[None]:
    """Let the programs that are made in this block share one copy of the state. None of them may be run."""
    token = _own_storages.set(weakref.WeakSet())
    try:
        yield
    finally:
        _own_storages.reset(token)


def deep_copy(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return a deep copy, in which a large tensor of zeros takes memory only where it gets written."""
    dense = [x for x in values.values() if isinstance(x, torch.Tensor) and x.layout is torch.strided]
    blanks = [x for x in dense if _is_large_blank(x)]
    holders = Counter(map(private.storage_id, dense if blanks else ()))
    made = {id(x): blank_like(x) for x in blanks if holders[private.storage_id(x)] == 1}
    return copy.deepcopy(dict(values), made)


def identity_of(tensor: torch.Tensor) -> Hashable:
    """Return a value that is equal for the buffers that were one tensor in the model."""
    return _origin_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _origin_of(tensor: torch.Tensor) -> object:
    return _origins.setdefault(tensor.untyped_storage(), object())


def _is_large_blank(x: torch.Tensor) -> bool:
    is_ordinary = type(x) is torch.Tensor and x.is_cpu and not (x.requires_grad or x.is_quantized)
    if not is_ordinary or x.nbytes < _LARGE_BLANK or x.is_conj() or x.is_neg():
        return False
    return not numpy.count_nonzero(numpy.asarray(bytes_of_storage(x.untyped_storage())))


def blank_like(x: torch.Tensor) -> torch.Tensor:
    """Return zeros that take memory only where they are written. NumPy asks the system for cleared pages."""
    storage = torch.from_numpy(numpy.zeros(x.untyped_storage().nbytes(), numpy.uint8)).untyped_storage()
    return torch.empty(0, dtype=x.dtype).set_(storage, x.storage_offset(), x.shape, x.stride())
