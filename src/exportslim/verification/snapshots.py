"""The values of written tensors after a call, kept as what differs from how each began."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from exportslim.graph.signature import is_plain

BLOCK = 1 << 20  # Tensors are compared in parts of this many elements, which keeps the masks small.

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FEW_ELEMENTS = 1 << 12
_SPARSE = 1 / 8  # The share of changed elements below which their positions take less room than a copy.


class _Changes(NamedTuple):
    start: Tensor
    positions: Tensor  # flat
    bits: Tensor


class Snapshots(Mapping[str, Tensor]):
    """Tensors by name. A call writes little of a large cache, so that is rebuilt whenever it is read."""

    def __init__(self) -> None:
        self._kept: dict[str, Tensor | _Changes] = {}

    def add(self, name: str, start: Tensor, now: Tensor) -> None:
        """Keep the present value of a tensor. ``start`` must never change."""
        positions = _few_changes(start, now)
        self._kept[name] = (
            now.clone() if positions is None else _Changes(start, positions, _bits(now).take(positions))
        )

    def changed_positions(self, name: str) -> Tensor | None:
        """Return the flat positions of the elements that changed, if they are few."""
        return kept.positions if isinstance(kept := self._kept[name], _Changes) else None

    @property
    def nbytes(self) -> int:
        """The memory that the snapshots take."""
        kept = self._kept.values()
        return sum(x.positions.nbytes + x.bits.nbytes if isinstance(x, _Changes) else x.nbytes for x in kept)

    def __getitem__(self, name: str) -> Tensor:
        if isinstance(kept := self._kept[name], Tensor):
            return kept
        return _bits(kept.start).clone().put_(kept.positions, kept.bits).view(kept.start.dtype)

    def __contains__(self, name: object) -> bool:
        return name in self._kept

    def __iter__(self) -> Iterator[str]:
        return iter(self._kept)

    def __len__(self) -> int:
        return len(self._kept)


def _few_changes(start: Tensor, now: Tensor) -> Tensor | None:
    """Return the flat positions at which the bits differ, unless a copy would do as well."""
    is_alike = (start.shape, start.dtype) == (now.shape, now.dtype) and is_plain(start) and is_plain(now)
    if not is_alike or now.numel() <= _FEW_ELEMENTS or now.is_complex() or now.itemsize not in _BITS:
        return None
    found, room = [], _SPARSE * now.numel()
    blocks = zip(*(_bits(x).flatten().split(BLOCK) for x in (start, now)), strict=True)
    for index, (old, new) in enumerate(blocks):
        if not torch.equal(old, new):
            found.append((old != new).nonzero()[:, 0] + index * BLOCK)
            if (room := room - len(found[-1])) < 0:
                return None
    return torch.cat(found) if found else None


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_neg().view(_BITS[tensor.itemsize])
