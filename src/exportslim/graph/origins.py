"""Which tensor of the user's model a buffer stands for, after any number of copies."""

import copy
from collections.abc import Hashable, Mapping

import torch
from torch.utils.weak import WeakIdKeyDictionary

_origins = WeakIdKeyDictionary()  # For each storage, an object that it shares with our copies of it.


def copied(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return copies that share memory as the tensors do, and have the same identities."""
    copies = copy.deepcopy(dict(tensors))
    for name, tensor in tensors.items():
        _origins[copies[name].untyped_storage()] = _origin_of(tensor)
    return copies


def identity_of(tensor: torch.Tensor) -> Hashable:
    """Return a value that is equal for the buffers that were one tensor in the model."""
    return _origin_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _origin_of(tensor: torch.Tensor) -> object:
    return _origins.setdefault(tensor.untyped_storage(), object())
