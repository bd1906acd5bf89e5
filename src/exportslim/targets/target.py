"""All that passes know about where a program will run."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import Node

from exportslim.analysis.work import Kind, Work

_BYTES_PER_OPERATION = 1 / 16


def bytes_and_arithmetic(work: Work) -> float:
    return 0 if work.kind is Kind.VIEW else work.bytes + work.arithmetic * _BYTES_PER_OPERATION


@dataclass(frozen=True)
class Target:
    """Derive one from a preset with ``dataclasses.replace``.

    Attributes:
        name: What reports call it.
        cost: The price of one call, in any unit. Only comparisons of sums matter.
        can_rewrite: False for a node that passes must leave as it is.
        semantic_key: Backend metadata that is part of a node's identity. It may hold lists and dicts.
        never_shared: Operators, by name, whose duplicates must stay apart.
        max_rank: The highest rank that a rewrite may bring into the graph.
        max_stride: The longest stride that a rewrite may give a convolution or a pooling.
        extra_passes: The passes, by name, that run only for the targets that ask for them.
        moves_quantized: Whether the backend takes a slice or permute of a bare integer tensor. If
            not, one stays between its dequantize and quantize, which the backend takes as a unit.
    """

    name: str
    cost: Callable[[Work], float] = bytes_and_arithmetic
    can_rewrite: Callable[[Node], bool] | None = None
    semantic_key: Callable[[Node], object] | None = None
    never_shared: frozenset[str] = frozenset()
    max_rank: int = 16
    max_stride: int = 1 << 30
    extra_passes: frozenset[str] = frozenset()
    moves_quantized: bool = True
